"""Read a results folder into tables."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from unbitrium_flwr.results.manifest import Manifest, PlannedRun
from unbitrium_flwr.results.store import RunStore

_FIRST_COLUMNS = ("round", "accuracy", "loss", "train-loss", "drift-mean", "drift-max", "drift-std")
_WHOLE_NUMBERS = (
    "drift-severity",
    "drift-clients",
    "drift-rejected",
    "drift-failed",
    "drift-stopped",
    "control-discarded",
    "control-rolled-back",
    "local-steps",
    "local-examples",
)


@dataclass(frozen=True)
class StoredRun:
    """A planned run with what it has stored so far."""

    plan: PlannedRun
    store: RunStore
    rounds: list[dict[str, Any]]
    outcome: dict[str, Any]

    @property
    def ended(self) -> bool:
        """Whether the run reached its last round or stopped early."""
        return self.outcome["status"] != "unfinished"

    @property
    def cell(self) -> dict[str, Any]:
        """The run's sweep values, with tables and lists as JSON text."""
        return {
            key: json.dumps(value) if isinstance(value, dict | list) else value
            for key, value in self.plan.cell.items()
        }

    @property
    def cell_label(self) -> str:
        """The run's sweep values in words; empty without a sweep."""
        return ", ".join(f"{key} = {value}" for key, value in self.cell.items())

    def series(self, metric: str) -> dict[int, float]:
        """Return a metric by round, for the rounds that have it."""
        return {row["round"]: row[metric] for row in self.rounds if metric in row}


def load_runs(manifest: Manifest, out: Path) -> list[StoredRun]:
    """Read every run of the manifest."""
    runs = []
    for plan in manifest.runs:
        store = plan.store(out)
        outcome = store.outcome()  # First, so that a run that ends meanwhile has all its rounds.
        runs.append(StoredRun(plan, store, store.rounds() if store.has_results() else [], outcome))
    return runs


def rounds_table(runs: list[StoredRun]) -> pd.DataFrame:
    """Return a row for each round of each run. Timings are left out, so it repeats exactly."""
    rows = []
    for run in runs:
        names = {"arm": run.plan.arm, **run.cell, "seed": run.plan.seed}
        rows += [names | row for row in run.rounds]
    first = ["arm", *runs[0].cell, "seed", *_FIRST_COLUMNS]
    rest = sorted({key for row in rows for key in row} - {*first, "seconds"})
    table = pd.DataFrame(rows, columns=first + rest)
    return table.astype({key: "Int64" for key in _WHOLE_NUMBERS if key in table})


def load_rounds(out: str | Path) -> pd.DataFrame:
    """Return the stored rounds of a study or a `flwr run`, finished or not."""
    folder = Path(out).expanduser()
    return rounds_table(load_runs(Manifest.read(folder), folder))
