"""Choose each arm's values by validation score, and say which runs that leaves to make."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unbitrium_flwr.results.manifest import Manifest, PlannedRun
from unbitrium_flwr.results.scores import Score, final_value

# No grid can reach past these, or past zero.
_UPPER_LIMITS = {"lr-decay": 1, "fraction-train": 1}


@dataclass(frozen=True)
class Candidate:
    """One point of an arm's grid, with a run for each seed."""

    runs: list[PlannedRun]
    validation: float | None  # The mean over the tuning seeds, once all of them are done.

    @property
    def values(self) -> dict[str, Any]:
        """The tuned settings."""
        return self.runs[0].tuned


@dataclass(frozen=True)
class Choice:
    """An arm's candidates at one point of the sweep. An arm without a grid has one."""

    candidates: list[Candidate]
    best: Candidate | None  # None until every candidate has its validation score.

    def keys_at_edge(self) -> list[str]:
        """Return the settings whose best value is the lowest or highest that was tried."""
        found = []
        for key, value in self.best.values.items() if self.best else ():
            tried = [c.values[key] for c in self.candidates if key in c.values]
            numbers = all(type(number) in (int, float) for number in tried)
            at_limit = value in (0, _UPPER_LIMITS.get(key))
            if numbers and not at_limit and (value == min(tried)) != (value == max(tried)):
                found.append(key)
        return found


def choose(manifest: Manifest, out: Path, unreadable: Collection[str] = ()) -> list[Choice]:
    """Return a choice for each arm and sweep point. No test score is looked at."""
    arms: dict[str, dict[str, list[PlannedRun]]] = defaultdict(lambda: defaultdict(list))
    for run in manifest.runs:
        arms[json.dumps([run.arm, run.cell])][json.dumps(run.tuned)].append(run)

    def validation(runs: list[PlannedRun]) -> float | None:
        trials = [run for run in runs if run.seed in manifest.tuning_seeds]
        if not all(run.folder_name not in unreadable and run.is_done(out) for run in trials):
            return None
        return statistics.fmean(_validation(run, out, manifest.last_rounds) for run in trials)

    choices = []
    for grid in arms.values():
        tuned = len(grid) > 1
        candidates = [
            Candidate(runs, validation(runs) if tuned else None) for runs in grid.values()
        ]
        choices.append(Choice(candidates, _best(candidates, out) if tuned else candidates[0]))
    return choices


def _validation(run: PlannedRun, out: Path, last_rounds: int) -> float:
    store = run.store(out)
    column = Score.of(store.inputs()).on_validation
    return final_value(store.rounds(), column, run.rounds, last_rounds)


def _best(candidates: list[Candidate], out: Path) -> Candidate | None:
    """Of equal scores the first wins, and one that is not finite loses to all."""
    scores = [c.validation for c in candidates if c.validation is not None]
    if len(scores) < len(candidates):
        return None
    sign = Score.of(candidates[0].runs[0].store(out).inputs()).sign
    merits = [-math.inf if math.isnan(score) else sign * score for score in scores]
    return candidates[merits.index(max(merits))]


def needed_runs(manifest: Manifest, choices: list[Choice]) -> list[PlannedRun]:
    """Return every candidate's tuning seeds, and all seeds of the winners known so far."""
    return [
        run
        for choice in choices
        for candidate in choice.candidates
        for run in candidate.runs
        if candidate is choice.best or run.seed in manifest.tuning_seeds
    ]


def count_runs(manifest: Manifest) -> tuple[int, int]:
    """Return how many runs and rounds the whole study takes, whichever candidates win."""
    rounds = {}
    for run in manifest.runs:
        trial = run.tuned if run.seed in manifest.tuning_seeds else None
        rounds[json.dumps([run.arm, run.cell, run.seed, trial])] = run.rounds or 0
    return len(rounds), sum(rounds.values())


def due_runs(manifest: Manifest, out: Path) -> list[PlannedRun]:
    """Return the runs to make now. When they are done, the winners' other seeds may be due."""
    return [run for run in needed_runs(manifest, choose(manifest, out)) if not run.is_done(out)]
