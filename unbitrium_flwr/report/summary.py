"""Each arm's line of the table, over its runs that have ended."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from unbitrium_flwr.metrics import Severity
from unbitrium_flwr.report.runs import Results, StoredArm, StoredRun, tuned_values
from unbitrium_flwr.report.statistics import Difference, paired_difference
from unbitrium_flwr.results.scores import Score

TARGET_SHARE = 0.95
# Scores at sweep points that differ in these are on different scales.
_PROBLEM_KEYS = ("dataset", "label-column", "task")


@dataclass(frozen=True)
class ArmSummary:
    """One arm at one point of the sweep, at its best values."""

    arm: StoredArm
    runs: list[StoredRun]
    last_rounds: int
    target: float | None = None
    difference: Difference | None = None
    baseline_final: float | None = None  # On the seeds that the difference is from.

    @property
    def score(self) -> Score:
        """The score by which the arm is compared."""
        return self.runs[0].score

    @cached_property
    def finals(self) -> dict[int, float]:
        """The final score of each seed."""
        return {run.plan.seed: run.final(self.score.name, self.last_rounds) for run in self.runs}

    @cached_property
    def final(self) -> float:
        """The mean final score."""
        return statistics.fmean(self.finals.values())

    @cached_property
    def idle_seeds(self) -> list[int]:
        """The seeds on which nothing was learned."""
        return [r.plan.seed for r in self.runs if _learned_nothing(r, self.finals[r.plan.seed])]

    @property
    def stopped(self) -> int:
        """How many runs stopped early."""
        return sum(run.outcome["status"] == "stopped" for run in self.runs)

    def other_scores(self) -> dict[str, float]:
        """Return the final value of all else that the initial model was scored on."""
        names = dict.fromkeys(key for run in self.runs for key in run.rounds[0])
        scores = {}
        for name in (name for name in names if name not in ("round", "seconds", self.score.name)):
            having = [run for run in self.runs if name in run.rounds[0]]
            scores[name] = statistics.fmean(run.final(name, self.last_rounds) for run in having)
        return scores

    def row(self, tuned_keys: list[str], tuning_seeds: int) -> dict[str, Any]:
        """Return the arm's line of `summary.csv`."""
        name, difference, finals = self.score.name, self.difference, list(self.finals.values())
        best = max if self.score.higher_is_better else min
        reached = [self._first_round_at_target(run) for run in self.runs]
        # Relative to a model that has blown up, any drift looks small.
        sound = [run for run in self.runs if run.outcome["status"] != "stopped"]
        drifts = [d for run in sound for d in run.series("relative-drift-mean").values()]
        drift = statistics.median(drifts) if drifts else None
        tuning = {
            **tuned_values(self.arm.plan, tuned_keys),
            "at-edge-of-grid": " ".join(self.arm.choice.keys_at_edge()),
            "tuning-seeds": tuning_seeds if len(self.arm.choice.candidates) > 1 else None,
        }
        spread = len(finals) > 1 and math.isfinite(self.final)
        return {
            "arm": self.arm.name,
            **self.arm.cell,
            **(tuning if tuned_keys else {}),
            "seeds": len(self.runs),
            "stopped": self.stopped,
            "learned-nothing": len(self.idle_seeds),
            "last-rounds": self.last_rounds,
            f"final-{name}": self.final,
            f"final-{name}-std": statistics.stdev(finals) if spread else None,
            f"best-{name}": statistics.fmean(
                best(run.series(name).values(), default=math.nan) for run in self.runs
            ),
            "difference": difference and difference.mean,
            "difference-low": difference and difference.low,
            "difference-high": difference and difference.high,
            "verdict": difference and difference.verdict,
            "seeds-to-settle": difference and difference.seeds_to_settle,
            f"target-{name}": self.target,
            "reached-target": sum(map(math.isfinite, reached)),
            "rounds-to-target": r if math.isfinite(r := statistics.median(reached)) else None,
            "local-steps": self._mean_total("local-steps"),
            "local-examples": self._mean_total("local-examples"),
            "discarded-rounds": self._mean_total("control-discarded") or 0.0,
            "relative-drift": drift,
            "severity": None if drift is None else Severity.of(drift).label,
            **{f"final-{other}": value for other, value in self.other_scores().items()},
        }

    def _first_round_at_target(self, run: StoredRun) -> float:
        if self.target is None or run.plan.seed in self.idle_seeds:
            return math.inf
        sign, scores = self.score.sign, run.series(self.score.name)
        return next((r for r in scores if sign * scores[r] >= sign * self.target), math.inf)

    def _mean_total(self, metric: str) -> float | None:
        known = any(run.series(metric) for run in self.runs)
        return statistics.fmean(run.total(metric) for run in self.runs) if known else None


def summarize(results: Results) -> list[ArmSummary]:
    """Return a summary for each arm and sweep point with a run that has ended."""
    manifest = results.manifest
    summaries = [
        ArmSummary(arm, ended, manifest.last_rounds)
        for arms in results.by_cell().values()
        for arm in arms
        if results.is_study and (ended := [run for run in arm.runs if run.ended])
    ]
    baselines = {s.arm.cell_label: s for s in summaries if s.arm.name == manifest.baseline}
    rivals = [a for a in results.arms if a.name != manifest.baseline and not a.plan.is_reference]
    problems: dict[str, list[ArmSummary]] = {}
    for summary in summaries:
        problems.setdefault(_problem(summary), []).append(summary)
    targets = {key: _target(own, results) for key, own in problems.items()}
    return [
        _compared(
            replace(s, target=targets[_problem(s)]),
            None if s.arm.name == manifest.baseline else baselines.get(s.arm.cell_label),
            max(len(rivals), 1),
        )
        for s in summaries
    ]


def _problem(summary: ArmSummary) -> str:
    return repr([summary.score, *map(summary.arm.cell.get, _PROBLEM_KEYS)])


def _target(summaries: list[ArmSummary], results: Results) -> float | None:
    """Return one target for all: most of the way from knowing nothing to the baseline's best."""
    score, manifest = summaries[0].score, results.manifest
    if manifest.target_accuracy and score.name == "accuracy":
        return manifest.target_accuracy
    alive = [s for s in summaries if len(s.idle_seeds) < len(s.runs) and math.isfinite(s.final)]
    baselines = [s for s in alive if s.arm.name == manifest.baseline]
    if not alive:
        return None
    leader = max(
        baselines or alive, key=lambda s: (not s.arm.plan.is_reference, score.sign * s.final)
    )
    start = statistics.fmean(_best_of(score, _without_learning(run)) for run in leader.runs)
    start = start if score.sign * start < score.sign * leader.final else leader.final
    exact = start + TARGET_SHARE * (leader.final - start)
    short = float(f"{exact:.3g}")
    # Where little was learned, three digits would move the target out of that range.
    return short if abs(short - exact) <= 0.02 * abs(leader.final - start) else exact


def _compared(summary: ArmSummary, baseline: ArmSummary | None, comparisons: int) -> ArmSummary:
    if baseline is None or baseline.score != summary.score:
        return summary
    seeds = [seed for seed in summary.finals if seed in baseline.finals]
    gaps = [summary.finals[seed] - baseline.finals[seed] for seed in seeds]
    if not gaps or not all(map(math.isfinite, gaps)):
        return summary
    ours, theirs = (
        {r.plan.seed: (r.outcome["model-sha256"], r.inputs["fingerprints"]["data"]) for r in s.runs}
        for s in (summary, baseline)
    )
    if summary.arm.plan.is_reference and not baseline.arm.plan.is_reference:
        difference = Difference(len(gaps), statistics.fmean(gaps), "reference")
    elif all(ours[seed] == theirs[seed] for seed in seeds) and not any(gaps):
        difference = Difference(len(gaps), 0.0, "identical", 0.0, 0.0)
    elif summary.score.name == "accuracy":
        difference = paired_difference(gaps, comparisons, 1 / summary.runs[0].inputs["test-rows"])
        if difference.low is not None and difference.high is not None:
            difference = replace(
                difference, low=max(difference.low, -1), high=min(difference.high, 1)
            )
    else:
        difference = paired_difference(gaps, comparisons, 0, summary.score.sign)
    against = statistics.fmean(baseline.finals[seed] for seed in seeds)
    return replace(summary, difference=difference, baseline_final=against)


def _learned_nothing(run: StoredRun, final: float) -> bool:
    """Say whether the run ended no better than it began, or than a constant guess could by luck."""
    score, (untrained, constant) = run.score, _without_learning(run)
    if score.name == "accuracy":
        luck = 2 * math.sqrt(constant * (1 - constant) / run.inputs["test-rows"])
    else:
        luck = 0.01 * abs(constant)
    return not score.sign * final > score.sign * _best_of(
        score, [untrained, constant + score.sign * luck]
    )


def _without_learning(run: StoredRun) -> tuple[float, float]:
    """Return the scores of the initial model and of the best constant guess; NaN if unknown."""
    constant = run.inputs.get("constant-score")
    if constant is None and run.score.name == "accuracy":
        classes = run.store.clients()["label-counts"].sum(0)
        constant = float(classes.max() / classes.sum())
    return run.rounds[0].get(run.score.name, math.nan), math.nan if constant is None else constant


def _best_of(score: Score, values: Iterable[float]) -> float:
    known = (score.sign * value for value in values if not math.isnan(value))
    return score.sign * max(known, default=-math.inf)
