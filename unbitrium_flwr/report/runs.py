"""Read one results folder, or several side by side."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from unbitrium_flwr.metrics import BAND_EDGES
from unbitrium_flwr.report.wording import listed
from unbitrium_flwr.results import damage
from unbitrium_flwr.results.manifest import Manifest, PlannedRun
from unbitrium_flwr.results.scores import Score, final_value
from unbitrium_flwr.results.store import RunStore
from unbitrium_flwr.results.tuning import Choice, choose, needed_runs

_FIRST_COLUMNS = ("round", "accuracy", "loss", "train-loss", "drift-mean", "drift-max", "drift-std")
_WHOLE_NUMBERS = re.compile(
    r"drift-(severity|clients|rejected|failed|stopped|withheld|band/.*)"
    r"|(control|dry-run)-(discarded|rolled-back)|local-(steps|examples)"
)


@dataclass(frozen=True)
class StoredRun:
    """A planned run with what it has stored so far. Damaged rounds are not read."""

    plan: PlannedRun
    store: RunStore
    rounds: list[dict[str, Any]]
    inputs: dict[str, Any]
    outcome: dict[str, Any]
    ended: bool = False
    damage: str | None = None

    @property
    def score(self) -> Score:
        """The score by which the run is compared."""
        return Score.of(self.inputs)

    @property
    def band_edges(self) -> tuple[float, ...]:
        """Where the run's severities begin."""
        return tuple(self.plan.settings.get("band-edges", BAND_EDGES))

    def total(self, metric: str) -> float:
        """Return a metric's sum over the rounds."""
        return sum(self.series(metric).values())

    def series(self, metric: str) -> dict[int, float]:
        """Return a metric by round, for the rounds where it is a number."""
        return {
            r["round"]: r[metric] for r in self.rounds if isinstance(r.get(metric), int | float)
        }

    def final(self, column: str, last_rounds: int) -> float:
        """Return a score's mean over the last rounds."""
        return final_value(self.rounds, column, self.plan.rounds, last_rounds)


@dataclass(frozen=True)
class StoredArm:
    """An arm at one point of the sweep: a row of the table."""

    name: str
    choice: Choice
    runs: list[StoredRun]  # At the best values, if they are known yet.
    trials: list[StoredRun]  # At the other values.

    @property
    def plan(self) -> PlannedRun:
        """The plan of one of the arm's runs."""
        return (self.choice.best or self.choice.candidates[0]).runs[0]

    @property
    def cell(self) -> dict[str, Any]:
        """The sweep's values, with tables and lists as JSON text."""
        return as_cells(self.plan.cell)

    @property
    def cell_label(self) -> str:
        """The sweep's values in words; empty without a sweep."""
        return ", ".join(f"{key} = {value}" for key, value in self.cell.items())

    @property
    def label(self) -> str:
        """The name, with the sweep's values."""
        return f"{self.name} ({self.cell_label})" if self.cell else self.name


@dataclass(frozen=True)
class Results:
    """What a report is about. Of several folders, the manifest is the first one's, retitled."""

    manifest: Manifest
    arms: list[StoredArm]

    @property
    def runs(self) -> list[StoredRun]:
        """Every run that the study needs, with the trials."""
        return [run for arm in self.arms for run in (*arm.runs, *arm.trials)]

    @property
    def is_study(self) -> bool:
        """Whether the runs have scores and seeds to compare; a deployment has neither."""
        return self.manifest.kind == "study"

    @property
    def tuned_keys(self) -> list[str]:
        """The settings that some arm is tuned on."""
        return list(dict.fromkeys(key for run in self.runs for key in run.plan.tuned))

    @property
    def band_edges(self) -> tuple[float, ...] | None:
        """Where the severities begin; None if the runs disagree."""
        edges = {run.band_edges for run in self.runs}
        return edges.pop() if len(edges) == 1 else None

    def by_cell(self) -> dict[str, list[StoredArm]]:
        """Return the arms at each point of the sweep."""
        cells: dict[str, list[StoredArm]] = {}
        for arm in self.arms:
            cells.setdefault(arm.cell_label, []).append(arm)
        return cells

    def rounds_table(self) -> pd.DataFrame:
        """Return a row for each round of each run. Timings are left out, so it repeats exactly."""
        tuned, rows = self.tuned_keys, []
        for arm in self.arms:
            for chosen, run in [*((True, r) for r in arm.runs), *((False, r) for r in arm.trials)]:
                names = {"arm": arm.name, **arm.cell, "seed": run.plan.seed}
                if tuned:
                    names |= tuned_values(run.plan, tuned) | {"chosen": chosen}
                rows += [row | names for row in run.rounds]
        present = {key for row in rows for key in row}
        swept = dict.fromkeys(key for arm in self.arms for key in arm.cell)
        first = ["arm", *swept, *tuned, *["chosen"] * bool(tuned), "seed", "round"]
        usual = [key for key in _FIRST_COLUMNS if key in present or key.startswith("drift-")]
        columns = dict.fromkeys([*first, *usual, *sorted(present - {"seconds"})])
        table = pd.DataFrame(rows, columns=list(columns))
        whole = [k for k in columns if _WHOLE_NUMBERS.fullmatch(k) and not (table[k] % 1).any()]
        return table.astype(dict.fromkeys(whole, "Int64"))


def as_cells(values: dict[str, Any]) -> dict[str, Any]:
    """Turn tables and lists into JSON text, so that each fits a cell."""
    return {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in values.items()}


def tuned_values(plan: PlannedRun, keys: Sequence[str]) -> dict[str, Any]:
    """Return the run's value for each key that some arm tunes, or None where it has none."""
    used = {key: value for key, value in plan.settings.items() if key not in plan.unused}
    known = plan.settings.get("options", {}) | used | plan.tuned
    return as_cells({key: known.get(key) for key in keys})


def read_results(folders: Sequence[Path]) -> Results:
    """Read the folders, finished or not. Of several, each arm is named after its folder."""
    parts = [_read_folder(folder) for folder in folders]
    if len(parts) == 1:
        return parts[0]
    names, arms, baselines = _short_names(folders), [], []
    for folder_name, part in zip(names, parts, strict=True):
        own = {arm.name for arm in part.arms}
        titles = {name: folder_name if len(own) == 1 else f"{folder_name}: {name}" for name in own}
        arms += [replace(arm, name=titles[arm.name]) for arm in part.arms]
        baselines.append(titles.get(part.manifest.baseline, folder_name))
    manifest = replace(
        parts[0].manifest,
        title=f"{names[0]} against {listed(names[1:])}",
        baseline=baselines[0],
        kind="study" if all(part.is_study for part in parts) else "deployment",
        launches=[launch for part in parts for launch in part.manifest.launches],
    )
    return Results(manifest, arms)


def _short_names(folders: Sequence[Path]) -> list[str]:
    paths = [folder.resolve() for folder in folders]
    if len(set(paths)) < len(paths):
        raise ValueError("a folder is named twice")
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    return [path.relative_to(os.path.commonpath(paths)).as_posix() for path in paths]


def _read_folder(out: Path) -> Results:
    manifest = Manifest.read(out)
    damaged = {
        plan.folder_name: found
        for plan in manifest.runs
        if (found := damage.in_rounds(plan.store(out)))
    }
    arms = []
    for choice in choose(manifest, out, damaged):
        best = {plan.folder_name for plan in choice.best.runs} if choice.best else set()
        runs = [
            _read_run(p, out, damaged.get(p.folder_name)) for p in needed_runs(manifest, [choice])
        ]
        chosen = [run for run in runs if run.plan.folder_name in best]
        trials = [run for run in runs if run.plan.folder_name not in best]
        arms.append(StoredArm(runs[0].plan.arm, choice, chosen, trials))
    return Results(manifest, arms)


def _read_run(plan: PlannedRun, out: Path, damaged: str | None) -> StoredRun:
    store = plan.store(out)
    if damaged or not store.has_results():
        return StoredRun(plan, store, [], {}, {}, damage=damaged)
    ended = plan.is_done(out)  # First, so that a run that ends meanwhile has all its rounds.
    return StoredRun(plan, store, store.rounds(), store.inputs(), store.outcome(), ended)


def load_rounds(out: str | Path) -> pd.DataFrame:
    """Return the stored rounds of a study, a `flwr run` or a deployment, finished or not."""
    results = read_results([Path(out).expanduser()])
    for run in (run for run in results.runs if run.damage):
        raise ValueError(f"in {run.store.folder}, {run.damage}; the study's command makes it again")
    return results.rounds_table()
