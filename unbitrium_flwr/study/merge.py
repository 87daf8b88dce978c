"""Join results folders into a new one, unless their runs cannot stand in one table."""

import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unbitrium_flwr.app.folder import changes, used_settings, with_free_folder
from unbitrium_flwr.app.inputs import data_source
from unbitrium_flwr.app.settings import RunSettings
from unbitrium_flwr.results import damage
from unbitrium_flwr.results.manifest import ROUNDS_KEY, Manifest, PlannedRun
from unbitrium_flwr.results.store import RunStore


@dataclass(frozen=True)
class _Source:
    """A run in one of the folders."""

    folder: Path
    manifest: Manifest
    run: PlannedRun

    @property
    def store(self) -> RunStore:
        return self.run.store(self.folder)

    @property
    def is_readable(self) -> bool:
        return self.store.has_results() and not damage.in_rounds(self.store)


def merge_folders(folders: Sequence[Path], out: Path) -> list[str]:
    """Copy the folders' runs and launches to `out`. Return what the user should hear of."""
    if len({folder.resolve() for folder in folders}) < 2:
        raise ValueError("name two or more different folders to merge")
    if out.is_file() or any(out.glob("*")):
        raise ValueError(f"{out} is not empty; merge into a new folder")
    manifests = {folder: Manifest.read(folder) for folder in folders}
    for folder in (folder for folder in folders if manifests[folder].kind != "study"):
        raise ValueError(f"{folder} holds a deployment; `unbitrium-flwr report A B` compares those")
    sources = [
        _Source(f, manifest, run) for f, manifest in manifests.items() for run in manifest.runs
    ]
    _refuse_other_settings(sources)
    _refuse_other_defaults(sources)
    _refuse_other_inputs([source for source in sources if source.is_readable])

    by_place: dict[str, list[_Source]] = defaultdict(list)
    for source in sources:
        by_place[source.run.place].append(source)
    kept = {place: max(twins, key=_completeness) for place, twins in by_place.items()}
    notes = [note for place in kept for note in _disagreements(kept[place], by_place[place])]
    shelved = [_Source(f, m, run) for f, m in manifests.items() for run in m.shelved]

    taken: set[str] = set()
    runs = [with_free_folder(replace(run, folder=""), taken) for run in _planned(sources)]
    shelf = [with_free_folder(source.run, taken) for source in shelved]
    launches = {json.dumps(one): one for m in manifests.values() for one in m.launches}
    merged = replace(
        manifests[folders[0]],
        runs=runs,
        shelved=shelf,
        tuning_seeds=sorted({seed for m in manifests.values() for seed in m.tuning_seeds}),
        launches=sorted(launches.values(), key=lambda launch: launch["time"]),
    )
    copies = [(kept[run.place], run) for run in runs if run.place in kept]
    _write(merged, [*copies, *zip(shelved, shelf, strict=True)], out)
    return notes


def _arm_key(run: PlannedRun) -> str:
    return json.dumps([run.arm, run.cell], sort_keys=True)


def _refuse_other_settings(sources: list[_Source]) -> None:
    """An arm must be the same on every seed, but for the values that it is tuned on."""
    first: dict[str, _Source] = {}
    for source in sources:
        other = first.setdefault(_arm_key(source.run), source)
        one, two = other.run, source.run
        if one.tuned.keys() != two.tuned.keys() and other.folder != source.folder:
            found = (
                f"it is tuned on {list(one.tuned)} in one, and on {list(two.tuned)} in the other"
            )
        elif other.folder != source.folder:
            found = changes(_at_values_of(two, one), two)
        else:
            continue
        if found:
            raise ValueError(
                f"'{two.arm}' differs between {other.folder} and {source.folder}: {found}"
            )


def _at_values_of(model: PlannedRun, run: PlannedRun) -> PlannedRun:
    """Return `run` with the seed and the tuned values of `model`."""
    settings = {key: model.settings[key] for key in (*model.tuned, "seed") if key in model.settings}
    names = [key.removeprefix("options.") for key in model.tuned if key not in settings]
    options = run.settings.get("options", {}) | {n: model.settings["options"][n] for n in names}
    return replace(run, settings=run.settings | {"options": options} | settings)


def _refuse_other_defaults(sources: list[_Source]) -> None:
    """Arms from two releases may differ in a setting that neither config names."""
    first: dict[str, tuple[Any, Path]] = {}
    for source in sources:
        defaults = RunSettings.BEFORE_THE_KEY | source.manifest.defaults
        for key, value in used_settings(source.run).items():
            if key in defaults and value == defaults[key]:
                other, folder = first.setdefault(key, (value, source.folder))
                if other != value:
                    raise ValueError(
                        f"{folder} and {source.folder} were made with different defaults: "
                        f"{key} is {other!r} in one, and {value!r} in the other"
                    )


def _refuse_other_inputs(sources: list[_Source]) -> None:
    """A name in the configs must stand for the same data or code in every folder."""
    first: dict[tuple[str, str], tuple[str, str, Path]] = {}
    for source in sources:
        settings = RunSettings.parse_stored(source.run.settings)
        names = {"data": ("data", data_source(settings))}
        for role, path in settings.import_paths().items():
            names |= dict.fromkeys([f"code of the {role}", f"{role}'s file"], (role, path))
        for what, fingerprint in source.store.inputs()["fingerprints"].items():
            key = names.get(what, (what, source.run.label))
            kind, other, folder = first.setdefault(key, (what, fingerprint, source.folder))
            if kind != what:
                older = source.folder if what.endswith("'s file") else folder
                raise ValueError(
                    f"{older} is from an earlier release, so its {key[1]} cannot be compared with "
                    "the others'. Run its study's command once, and merge again"
                )
            if other != fingerprint:
                raise ValueError(f"{folder} and {source.folder} differ in the {what} ({key[1]})")


def _completeness(source: _Source) -> tuple[int, bool]:
    if not source.is_readable:
        return -1, source.store.has_results()
    store = source.store
    return len(store.rounds()), store.is_finished() and not damage.in_model(store)


def _disagreements(kept: _Source, twins: list[_Source]) -> Iterator[str]:
    """The same run may only differ between machines that round differently."""
    for twin in (twin for twin in twins if twin is not kept and twin.is_readable):
        pairs = zip(kept.store.rounds(), twin.store.rounds(), strict=False)
        if all(a[key] == b[key] for a, b in pairs for key in a.keys() & b.keys() - {"seconds"}):
            continue
        found = f"'{kept.run.label}' has other results in {kept.folder} than in {twin.folder}"
        if len(_machines(kept.manifest) | _machines(twin.manifest)) < 2:
            raise ValueError(f"{found}, although its settings, inputs and hardware are the same")
        yield f"{found}, as other hardware or versions can cause. Those of {kept.folder} are kept."


def _machines(manifest: Manifest) -> set[str]:
    return {
        repr([one["versions"], one["hardware"]["processor"], one["hardware"]["device"]])
        for one in manifest.launches
    }


def _planned(sources: list[_Source]) -> Iterator[PlannedRun]:
    """Yield every point of an arm's grids with each of its seeds, at the most rounds planned."""
    arms: dict[str, list[PlannedRun]] = defaultdict(list)
    for source in sources:
        arms[_arm_key(source.run)].append(source.run)
    for runs in arms.values():
        grid: dict[str, list[PlannedRun]] = defaultdict(list)
        for run in runs:
            grid[json.dumps(run.tuned, sort_keys=True)].append(run)
        for same in grid.values():
            rivals = same if ROUNDS_KEY in same[0].tuned else runs
            rounds = max(run.rounds or 0 for run in rivals)
            for seed in dict.fromkeys(run.seed for run in runs):
                yield replace(
                    same[0], settings=same[0].settings | {"seed": seed, ROUNDS_KEY: rounds}
                )


def _write(manifest: Manifest, copies: list[tuple[_Source, PlannedRun]], out: Path) -> None:
    """`out` appears whole or not at all."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".merging-") as scratch:
        partial = Path(scratch, "results")
        partial.mkdir()
        for source, run in copies:
            if source.store.has_results():
                shutil.copytree(source.store.folder, run.store(partial).folder)
        manifest.write(partial)
        if out.exists():
            out.rmdir()
        partial.rename(out)
