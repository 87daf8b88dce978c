"""From a study's TOML file to its manifest."""

import math
import tomllib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from unbitrium_flwr.app.checks import check_options
from unbitrium_flwr.app.settings import REFERENCES, Host, RunSettings, Table, suggestion
from unbitrium_flwr.app.user_code import imported_afresh
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.study.arms import OPTION, normalized, read_arms, read_grid, refuse_repeats
from unbitrium_flwr.study.plan import REFERENCE_NAMES, Planner, Variant, references
from unbitrium_flwr.training.data.sources import is_generated
from unbitrium_flwr.training.data.sources.synthetic import parse_synthetic

TRACKERS = ("tensorboard", "wandb", "mlflow")
_SEEDS_FOR_EACH_TUNING_SEED = 3


def _names_among(choices: tuple[str, ...]) -> BeforeValidator:
    def check(value: Any) -> list[str]:
        names = [str(name).lower() for name in (value if isinstance(value, list) else [value])]
        for name in (name for name in names if name not in choices):
            raise ValueError(f"choose among {', '.join(choices)}.{suggestion(name, choices)}")
        return list(dict.fromkeys(names))

    return BeforeValidator(check)


class StudyTable(Table):
    """The keys of a study's file that are not settings of a run."""

    title: str = ""
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], Field(min_length=1)] = Field([0])
    arms: Annotated[list[dict[str, Any]], Field(min_length=1)] = Field([{}])
    sweep: dict[str, Any] = Field({})
    tune: dict[str, Any] | None = None
    tune_seeds: int | None = Field(None, ge=1)
    references: Annotated[list[str], _names_among(REFERENCES)] = Field([])
    baseline: str = ""
    last_rounds: int = Field(1, ge=1)
    target_accuracy: float | None = Field(None, gt=0, le=1)
    trackers: Annotated[list[str], _names_among(TRACKERS)] = Field([])


def read_study(
    config: str | Path | Mapping[str, Any], data_dir: str | Path | None, *, resuming: bool = False
) -> Manifest:
    """Check a study's file, or a mapping of the same content, and resolve it into runs."""
    if isinstance(config, Mapping):
        return _resolve(config, Path.cwd(), "Study", data_dir, resuming)
    path = Path(config).expanduser().absolute()
    try:
        table = tomllib.loads(_text_of(path))
        if not table:
            raise ValueError("the file holds no settings; `unbitrium-flwr init` writes some")
        return _resolve(table, path.parent, path.stem, data_dir, resuming)
    except ValueError as error:
        raise ValueError(f"{config}: {error}") from error


def own_code_afresh(manifest: Manifest) -> AbstractContextManager[None]:
    """Return a block in which the study's own modules are imported as they are on disk."""
    settings = (RunSettings.parse_stored(run.settings) for run in manifest.runs)
    paths = {path for one in settings for path in one.import_paths().values()}
    return imported_afresh(sorted(paths), manifest.host["code-dir"])


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("the file is not in UTF-8, as TOML must be; save it as UTF-8") from None


def _resolve(
    table: Mapping[str, Any], folder: Path, name: str, data_dir: str | Path | None, resuming: bool
) -> Manifest:
    table = normalized(table)
    run_keys, host_keys = RunSettings.key_names(), Host.key_names()
    shared = {k: table.pop(k) for k in list(table) if k in run_keys or k.startswith(OPTION)}
    host = Host.parse({key: table.pop(key) for key in host_keys if key in table})
    study = StudyTable.parse(table, other_keys=[*run_keys, *host_keys])
    host = _located(host, folder, data_dir)

    seeds = _seeds(study, shared)
    arms = read_arms(study.arms, shared, tuned=study.tune is not None)
    sweep, grid = read_grid("[sweep]", study.sweep), read_grid("[tune]", study.tune or {})
    variants = Planner(shared, sweep, grid, arms, folder, host).variants(len(seeds))
    baseline = _baseline(study.baseline, variants)
    variants += references(study.references, [v for v in variants if v.arm == baseline])
    refuse_repeats(
        "arm name", [arm.name for arm in arms] + [REFERENCE_NAMES[r] for r in study.references]
    )
    cells = list(dict.fromkeys(repr(variant.cell) for variant in variants))
    variants.sort(key=lambda variant: cells.index(repr(variant.cell)))
    _check_scores(study, variants)
    if not resuming:  # What is stored can be finished.
        _refuse_synthetic_alphas(variants)

    manifest = Manifest(
        title=study.title or name,
        baseline=baseline,
        runs=[run for variant in variants for run in variant.runs(seeds)],
        target_accuracy=study.target_accuracy,
        last_rounds=study.last_rounds,
        tuning_seeds=_tuning_seeds(study, seeds, variants),
        trackers=study.trackers,
        host=host.model_dump(),
    )
    with own_code_afresh(manifest):
        for variant in variants:
            try:
                check_options(variant.settings, host)
            except ValueError as error:
                raise ValueError(f"in arm {variant.arm!r}: {error}") from error
    return manifest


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
        refuse_repeats("seed", study.seeds)
        return study.seeds
    if "seeds" in study.model_fields_set:
        raise ValueError("give seed or seeds, not both")
    return [RunSettings.parse({"seed": shared.pop("seed")}).seed]


def _tuning_seeds(study: StudyTable, seeds: list[int], variants: list[Variant]) -> list[int]:
    if not any(variant.tuned for variant in variants):
        if study.tune is not None or study.tune_seeds:
            raise ValueError("there is nothing to tune: give [tune] a list, as in lr = [0.03, 0.1]")
        return []
    count = study.tune_seeds or math.ceil(len(seeds) / _SEEDS_FOR_EACH_TUNING_SEED)
    if count > len(seeds):
        raise ValueError(f"tune-seeds is {count}, but there are only {len(seeds)} seeds")
    return seeds[:count]


def _baseline(chosen: str, variants: list[Variant]) -> str:
    candidates = [variant for variant in variants if not variant.settings.reference] or variants
    names = list(dict.fromkeys(variant.arm for variant in candidates))
    if chosen and chosen not in names:
        if chosen in {*REFERENCE_NAMES.values(), *(variant.arm for variant in variants)}:
            raise ValueError(f"{chosen!r} is a reference, and cannot be the baseline")
        raise ValueError(f"baseline {chosen!r} is not among {names}.{suggestion(chosen, names)}")
    plain = (
        v.arm
        for v in candidates
        if (v.settings.strategy, v.settings.client, v.settings.controller) == ("fedavg", "", "off")
    )
    return chosen or next(plain, names[0])


def _check_scores(study: StudyTable, variants: list[Variant]) -> None:
    tasks = {variant.settings.task for variant in variants}
    if tasks >= {"classification", "regression"}:
        raise ValueError("classification and regression have no score in common; make two studies")
    if study.target_accuracy and "regression" in tasks:
        raise ValueError("target-accuracy has no effect here: a regression has no accuracy")
    if study.last_rounds > (rounds := min(v.settings.num_server_rounds for v in variants)):
        raise ValueError(f"last-rounds is {study.last_rounds}, but a run has only {rounds} rounds")


def _refuse_synthetic_alphas(variants: list[Variant]) -> None:
    names = sorted({v.settings.dataset for v in variants if is_generated(v.settings.dataset)})
    by_beta: dict[float, tuple[float, str]] = {}
    for name in names:
        if spread := parse_synthetic(name):
            alpha, other = by_beta.setdefault(spread[1], (spread[0], name))
            if alpha != spread[0]:
                raise ValueError(
                    f"{other} and {name} differ only in alpha, which has no effect: as in the "
                    "FedProx paper's generator, it adds the same amount to every class's score, so "
                    "no label changes. Vary beta, the second number"
                )
