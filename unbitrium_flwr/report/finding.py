"""A study's result in plain words."""

from collections.abc import Sequence

from unbitrium_flwr.report.runs import StoredRun
from unbitrium_flwr.report.statistics import ArmSummary, Difference

_NAMED_AT_MOST = 4


def state_finding(baseline: str, summaries: list[ArmSummary], runs: list[StoredRun]) -> list[str]:
    """Return the finding: a headline, then what qualifies it."""
    compared = [(s, s.difference) for s in summaries if s.difference is not None]
    sentences = _comparison(baseline, compared) if compared else _single_arm(summaries)
    if stopped := [s for s in summaries if s.stopped]:
        counts = [f"{_name(s)} in {s.stopped} of {_seeds(len(s.runs))}" for s in stopped]
        sentences.append(
            f"Training diverged and was stopped for {_listed(counts)}. "
            "Such a run counts with its last good model."
        )
    if unfinished := sum(not run.ended for run in runs):
        sentences.append(
            f"{unfinished} of {len(runs)} runs are unfinished, and left out of the summary. "
            "The command that started them resumes them."
        )
    return sentences


def _single_arm(summaries: list[ArmSummary]) -> list[str]:
    if not summaries:
        return ["No run has ended yet."]
    scores = [f"{_name(s)} reached {s.row()['final-accuracy']:.1%} accuracy" for s in summaries]
    return [f"{_listed(scores)}.", "There is no pair of arms to compare."]


def _comparison(baseline: str, compared: list[tuple[ArmSummary, Difference]]) -> list[str]:
    def having(verdict: str) -> list[tuple[ArmSummary, Difference]]:
        found = [pair for pair in compared if pair[1].verdict == verdict]
        return sorted(found, key=lambda pair: -abs(pair[1].mean))

    sentences = []
    for verdict, verb in (("better", "beat"), ("worse", "did worse than")):
        if found := having(verdict):
            gaps = [f"{_name(s)} by {abs(d.mean) * 100:.1f} points" for s, d in found]
            who = "One arm" if len(found) == 1 else f"{len(found)} arms"
            sentences.append(f"{who} {verb} {baseline}: {_listed(gaps)}.")
    if unclear := having("no difference found"):
        names = _listed([_name(s) for s, _ in unclear])
        low, high = min(d.low or 0 for _, d in unclear), max(d.high or 0 for _, d in unclear)
        seeds = _seeds(min(d.pairs for _, d in unclear))
        sentences += [
            f"No difference from {baseline} was found for {names}.",
            f"That does not show that they are equal: with {seeds}, "
            f"anything from {low * 100:+.1f} to {high * 100:+.1f} points is possible.",
        ]
    if lone := having("too few seeds"):
        gaps = [f"{_name(s)} {d.mean * 100:+.1f}" for s, d in lone]
        sentences += [
            f"One seed cannot tell a difference from {baseline} from chance.",
            f"On that seed the gaps in points were: {_listed(gaps)}.",
        ]
    if same := having("identical"):
        sentences.append(
            f"{_listed([_name(s) for s, _ in same])} gave exactly the same models as {baseline}."
        )
    return sentences


def _name(summary: ArmSummary) -> str:
    return f"{summary.arm} ({summary.cell_label})" if summary.cell_label else summary.arm


def _seeds(count: int) -> str:
    return "1 seed" if count == 1 else f"{count} seeds"


def _listed(items: Sequence[str]) -> str:
    if len(items) > _NAMED_AT_MOST:
        items = [*items[: _NAMED_AT_MOST - 1], f"{len(items) - _NAMED_AT_MOST + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
