"""From a study's TOML file to the list of its runs."""

import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from unbitrium_flwr.app.clients import flower_partitioner
from unbitrium_flwr.app.inputs import source_file
from unbitrium_flwr.app.settings import (
    DEFAULT_CLIENTS,
    FLOWER_PARTITIONERS,
    Host,
    RunSettings,
    Table,
    suggestion,
)
from unbitrium_flwr.results.manifest import Manifest, PlannedRun
from unbitrium_flwr.training.data.sources import is_import_path

MAX_RUNS = 10_000
_Values = Annotated[list[Any], Field(min_length=1)]


class StudyTable(Table):
    """The keys of a study's file that are not settings of a run."""

    title: str = ""
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] = Field([0])
    baseline: str = ""
    target_accuracy: float | None = Field(None, gt=0, le=1)
    arms: Annotated[list[dict[str, Any]], Field(min_length=1)] = Field([{}])
    sweep: dict[str, _Values] = Field({})


def read_study(config: str | Path | Mapping[str, Any], data_dir: str | Path | None) -> Manifest:
    """Check a study's file, or a mapping of the same content, and resolve it into runs."""
    if isinstance(config, Mapping):
        return _resolve(config, Path.cwd(), "Study", data_dir)
    path = Path(config).expanduser().absolute()
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if not table:
            raise ValueError("the file holds no settings; `unbitrium-flwr init` writes some")
        return _resolve(table, path.parent, path.stem, data_dir)
    except ValueError as error:
        raise ValueError(f"{config}: {error}") from error


def _resolve(
    table: Mapping[str, Any], folder: Path, default_title: str, data_dir: str | Path | None
) -> Manifest:
    table = _normalized(table)
    run_keys, host_keys = RunSettings.key_names(), Host.key_names()
    shared = {key: table.pop(key) for key in run_keys if key in table}
    host = Host.parse({key: table.pop(key) for key in host_keys if key in table})
    study = StudyTable.parse(table, other_keys=[*run_keys, *host_keys])
    host = _located(host, folder, data_dir)

    sweep = _normalized(study.sweep)
    arms = [arm for written in study.arms for arm in _expand_arm(_normalized(written))]
    seeds = _seeds(study, shared)
    count = len(arms) * len(seeds) * math.prod(map(len, sweep.values()))
    if count > MAX_RUNS:
        raise ValueError(f"the study has {count:,} runs; the limit is {MAX_RUNS:,}")
    _check_sweep(sweep, arms)

    cells = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
    names = [arm.pop("name", None) or _default_name(shared | arm, arm) for arm in arms]
    _refuse_repeats("arm name", names)
    runs, used = [], set()
    for cell, (name, arm) in itertools.product(cells, zip(names, arms, strict=True)):
        try:
            settings, idle = _settings(shared | cell, arm, folder, host)
        except ValueError as error:
            own_fault = any(key in str(error) for key in arm)
            raise ValueError(f"in arm {name!r}: {error}" if own_fault else str(error)) from error
        used |= (shared | cell).keys() - idle.keys() - arm.keys()
        for seed in seeds:
            seeded = settings.model_copy(update={"seed": seed})
            runs.append(PlannedRun(arm=str(name), cell=cell, settings=seeded.model_dump()))
    for key in (shared | sweep).keys() - used:
        reason = f"it needs {idle[key]}" if key in idle else "every arm sets its own"
        raise ValueError(f"{key} has no effect on any arm: {reason}")
    return Manifest(
        title=study.title or default_title,
        baseline=_baseline(study.baseline, runs),
        target_accuracy=study.target_accuracy,
        host=host.model_dump(),
        runs=runs,
    )


def _normalized(table: Mapping[str, Any]) -> dict[str, Any]:
    """Accept `Local_Epochs` for `local-epochs`."""
    keys = [key.strip().lower().replace("_", "-") for key in table]
    _refuse_repeats("key", keys)
    return dict(zip(keys, table.values(), strict=True))


def _refuse_repeats(what: str, values: list[Any]) -> None:
    seen = set()
    for text in map(repr, values):
        if text in seen:
            raise ValueError(f"the {what} {text} occurs twice")
        seen.add(text)


def _located(host: Host, folder: Path, data_dir: str | Path | None) -> Host:
    """Make paths absolute: those in the file count from its folder."""
    data = folder / Path(host.data_dir).expanduser() if host.data_dir else None
    data = Path(data_dir).expanduser().absolute() if data_dir else data
    if data is not None and not data.is_dir():
        raise ValueError(f"data-dir: there is no folder {data}")
    code = folder / Path(host.code_dir).expanduser()
    return host.model_copy(update={"data_dir": str(data or ""), "code_dir": str(code)})


def _seeds(study: StudyTable, shared: dict[str, Any]) -> list[int]:
    if "seed" not in shared:
        _refuse_repeats("seed", study.seeds)
        return study.seeds
    if "seeds" in study.model_fields_set:
        raise ValueError("give seed or seeds, not both")
    return [RunSettings.parse({"seed": shared.pop("seed")}).seed]


def _expand_arm(arm: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Turn an arm with lists, as in `proximal-mu = [0.01, 0.1]`, into one for each value."""
    lists = {k: v for k, v in arm.items() if isinstance(v, list) and v and k != "client-sizes"}
    if math.prod(map(len, lists.values())) > MAX_RUNS:
        raise ValueError(f"an arm's lists make more than {MAX_RUNS:,} runs")
    for values in itertools.product(*lists.values()):
        chosen = dict(zip(lists, values, strict=True))
        if chosen and "name" in arm:
            chosen["name"] = " ".join([str(arm["name"]), *_spelled(chosen)])
        yield arm | chosen


def _spelled(settings: Mapping[str, Any]) -> list[str]:
    return [
        f"{key.removeprefix('proximal-')}={f'{value:g}' if type(value) is float else value}"
        for key, value in settings.items()
    ]


def _default_name(settings: Mapping[str, Any], arm: Mapping[str, Any]) -> str:
    strategy = str(settings.get("strategy", "fedavg")).lower()
    proper = {"fedavg": "FedAvg", "fedprox": "FedProx", "fednova": "FedNova"}
    own = {key: value for key, value in arm.items() if key != "strategy"}
    return " ".join([proper.get(strategy, strategy.upper()), *_spelled(own)])


def _check_sweep(sweep: Mapping[str, list[Any]], arms: list[dict[str, Any]]) -> None:
    for key, values in sweep.items():
        _refuse_repeats(f"{key} value", values)
        if any(key in arm for arm in arms):
            raise ValueError(f"{key} is both swept and set in an arm; keep one")
    if any("seed" in table for table in (sweep, *arms)):
        raise ValueError("list the seeds as `seeds = [0, 1, 2]`, so that all arms share them")


def _settings(
    shared: dict[str, Any], arm: dict[str, Any], folder: Path, host: Host
) -> tuple[RunSettings, dict[str, str]]:
    """Return an arm's settings, and the shared keys that mean nothing to it."""
    idle = RunSettings.parse(shared | arm, ["name"]).idle_keys()
    settings = RunSettings.parse({k: v for k, v in shared.items() if k not in idle} | arm)
    settings.refuse_idle_keys()
    settings = settings.with_clients(DEFAULT_CLIENTS).with_mixture_read(folder)
    if settings.split in FLOWER_PARTITIONERS:
        flower_partitioner(settings)
    for path in (settings.model, settings.controller, settings.dataset):
        if is_import_path(path):
            source_file(path, host.code_dir)
    return settings, idle


def _baseline(chosen: str, runs: list[PlannedRun]) -> str:
    names = list(dict.fromkeys(run.arm for run in runs))
    if chosen and chosen not in names:
        raise ValueError(f"baseline {chosen!r} is not among {names}.{suggestion(chosen, names)}")
    plain = (
        r.arm
        for r in runs
        if (r.settings["strategy"], r.settings["controller"]) == ("fedavg", "off")
    )
    return chosen or next(plain, names[0])
