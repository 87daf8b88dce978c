"""Summarise each arm, and compare it with the baseline seed by seed."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scipy.special import stdtrit

from unbitrium_flwr.metrics import Severity
from unbitrium_flwr.report.runs import StoredRun
from unbitrium_flwr.results.manifest import Manifest

CONFIDENCE = 0.95
_DEFAULT_TARGET_SHARE = 0.95


@dataclass(frozen=True)
class Difference:
    """An arm's final accuracy minus the baseline's. One pair gives no interval."""

    pairs: int
    mean: float
    low: float | None = None
    high: float | None = None
    identical: bool = False

    @property
    def verdict(self) -> str:
        """What the interval allows to say."""
        if self.identical:
            return "identical"
        if self.low is None or self.high is None:
            return "too few seeds"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no difference found"


def paired_difference(
    differences: Sequence[float], comparisons: int, resolution: float
) -> Difference:
    """Return Student's t interval, widened so that all `comparisons` hold at once (Bonferroni).

    Accuracy moves in steps of `resolution`, so a few seeds can agree exactly by chance. The
    standard deviation therefore counts as at least one step.
    """
    pairs, mean = len(differences), statistics.fmean(differences)
    if pairs < 2:
        return Difference(pairs, mean)
    error = max(statistics.stdev(differences), resolution) / math.sqrt(pairs)
    margin = float(stdtrit(pairs - 1, 1 - (1 - CONFIDENCE) / (2 * comparisons))) * error
    return Difference(pairs, mean, max(mean - margin, -1.0), min(mean + margin, 1.0))


@dataclass(frozen=True)
class ArmSummary:
    """One arm at one point of the sweep, over its runs that have ended."""

    runs: list[StoredRun]
    target: float
    difference: Difference | None

    @property
    def arm(self) -> str:
        """The arm's name."""
        return self.runs[0].plan.arm

    @property
    def cell_label(self) -> str:
        """The sweep values in words."""
        return self.runs[0].cell_label

    @property
    def stopped(self) -> int:
        """How many runs stopped early."""
        return sum(run.outcome["status"] == "stopped" for run in self.runs)

    def row(self) -> dict[str, Any]:
        """Return the arm's line of `summary.csv`."""
        finals = [final_accuracy(run) for run in self.runs]
        reached = [_first_round_at(run, self.target) for run in self.runs]
        typical_round = statistics.median(reached)
        drifts = [d for run in self.runs for d in run.series("relative-drift-mean").values()]
        drift = statistics.median(drifts) if drifts else None
        severity = None if drift is None else Severity.of(drift)
        difference = self.difference
        return {
            "arm": self.arm,
            **self.runs[0].cell,
            "seeds": len(self.runs),
            "stopped": self.stopped,
            "final-accuracy": statistics.fmean(finals),
            "final-accuracy-std": statistics.stdev(finals) if len(finals) > 1 else None,
            "best-accuracy": statistics.fmean(
                max(r.series("accuracy").values()) for r in self.runs
            ),
            "difference": difference and difference.mean,
            "difference-low": difference and difference.low,
            "difference-high": difference and difference.high,
            "verdict": difference and difference.verdict,
            "target-accuracy": self.target,
            "reached-target": sum(map(math.isfinite, reached)),
            "rounds-to-target": typical_round if math.isfinite(typical_round) else None,
            "local-steps": self._mean_total("local-steps"),
            "local-examples": self._mean_total("local-examples"),
            "discarded-rounds": self._mean_total("control-discarded"),
            "relative-drift": drift,
            "severity": None if severity is None else severity.label,
            "action": None if severity is None else severity.action,
        }

    def _mean_total(self, metric: str) -> float:
        return statistics.fmean(sum(run.series(metric).values()) for run in self.runs)


def final_accuracy(run: StoredRun) -> float:
    """Return the accuracy of the run's saved model: after an early stop, the last good one."""
    return run.rounds[-1]["accuracy"]


def _first_round_at(run: StoredRun, target: float) -> float:
    return next(
        (r for r, accuracy in run.series("accuracy").items() if accuracy >= target), math.inf
    )


def summarize(manifest: Manifest, runs: list[StoredRun]) -> list[ArmSummary]:
    """Return a summary for each arm and cell with at least one run that has ended."""
    cells: dict[str, dict[str, list[StoredRun]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if run.ended:
            cells[run.cell_label][run.plan.arm].append(run)
    comparisons = len({(r.cell_label, r.plan.arm) for r in runs if r.plan.arm != manifest.baseline})
    summaries = []
    for arms in cells.values():
        baseline = arms.get(manifest.baseline, [])
        reference = statistics.fmean(map(final_accuracy, baseline or next(iter(arms.values()))))
        target = manifest.target_accuracy or round(_DEFAULT_TARGET_SHARE * reference, 3)
        for own in arms.values():
            difference = None if own is baseline else _compare(own, baseline, comparisons)
            summaries.append(ArmSummary(own, target, difference))
    return summaries


def _compare(
    runs: list[StoredRun], baseline: list[StoredRun], comparisons: int
) -> Difference | None:
    by_seed = {run.plan.seed: run for run in baseline}
    pairs = [(run, by_seed[seed]) for run in runs if (seed := run.plan.seed) in by_seed]
    if not pairs:
        return None
    if all(a.outcome["model-sha256"] == b.outcome["model-sha256"] for a, b in pairs):
        return Difference(len(pairs), 0.0, 0.0, 0.0, identical=True)
    differences = [final_accuracy(a) - final_accuracy(b) for a, b in pairs]
    return paired_difference(differences, comparisons, 1 / runs[0].store.inputs()["test-rows"])
