"""What the results show, in plain words: the effects first, then what qualifies them."""

import math
from collections.abc import Iterator

from unbitrium_flwr.report.deployment import named_runs, state_of
from unbitrium_flwr.report.runs import Results
from unbitrium_flwr.report.statistics import MOST_SEEDS, Difference
from unbitrium_flwr.report.summary import ArmSummary
from unbitrium_flwr.report.wording import counted, gap, in_text, in_words, listed, spelled
from unbitrium_flwr.results import damage

_EXPLAINED_AT_MOST = 3


def state_finding(results: Results, summaries: list[ArmSummary]) -> list[str]:
    """Return the finding. Its first sentence is the headline."""
    left_out, lost_models = _damage(results)
    if not results.is_study:
        states = [state_of(name, run) for name, run in named_runs(results).items()]
        return [*left_out, *(map(" ".join, states) if states[1:] else states[0]), *lost_models]
    return [
        *left_out,
        *(list(_comparison(results.manifest.baseline, summaries)) or _scores(summaries)),
        *_unlike(results.manifest.baseline, summaries),
        *_references(results.manifest.baseline, summaries),
        *_failures(summaries),
        *_edges(summaries),
        *_gaps_in_the_record(results),
        *lost_models,
    ]


def _scores(summaries: list[ArmSummary]) -> list[str]:
    if not summaries:
        return ["No run has ended yet, or none at its arm's best values."]
    scores = [
        f"{s.arm.label} reached {in_text(s.score.name, s.final)} {in_words(s.score.name)}"
        for s in summaries
    ]
    return [f"{listed(scores)}."]


def _having(verdict: str, summaries: list[ArmSummary]) -> list[tuple[ArmSummary, Difference]]:
    """Return the arms with that verdict, the largest gap first."""
    found = [(s, s.difference) for s in summaries if s.difference]
    return sorted((p for p in found if p[1].verdict == verdict), key=lambda p: -abs(p[1].mean))


def _size(summary: ArmSummary, difference: Difference) -> str:
    """Return "17.1 points (97.5% against 80.4%)"."""
    name, theirs = summary.score.name, summary.baseline_final or 0.0
    both = f"{in_text(name, theirs + difference.mean)} against {in_text(name, theirs)}"
    return f"{gap(name, abs(difference.mean))} ({both})"


def _standing(summary: ArmSummary, difference: Difference, baseline: str) -> str:
    if math.isclose(difference.mean, 0, abs_tol=1e-12 * abs(summary.final)):
        return f"{summary.arm.label} is level with {baseline}"
    side = "ahead of" if summary.score.sign * difference.mean > 0 else "behind"
    return f"{summary.arm.label} is {side} {baseline} by {_size(summary, difference)}"


def _comparison(baseline: str, summaries: list[ArmSummary]) -> Iterator[str]:
    for verdict, verb in (("better", "beat"), ("worse", "did worse than")):
        if found := _having(verdict, summaries):
            gaps = [f"{s.arm.label} by {_size(s, d)}" for s, d in found]
            who = "One arm" if len(found) == 1 else f"{len(found)} arms"
            yield f"{who} {verb} {baseline}: {listed(gaps)}."
    unsettled = _having("not settled", summaries)
    for summary, d in unsettled[:_EXPLAINED_AT_MOST]:
        name, seeds = summary.score.name, d.seeds_to_settle
        low, high = gap(name, d.low or 0, "+", unit=False), gap(name, d.high or 0, "+")
        need = f"about {seeds} seeds would" if seeds else f"not even {MOST_SEEDS:,} seeds would"
        yield (
            f"{_standing(summary, d, baseline)}, but that is not settled: {d.pairs} seeds "
            f"allow {low} to {high}, and {need} settle a gap of that size."
        )
    if rest := unsettled[_EXPLAINED_AT_MOST:]:
        gaps = [f"{s.arm.label} {gap(s.score.name, d.mean, '+')}" for s, d in rest]
        yield f"Smaller gaps that are not settled either: {listed(gaps)}."
    if lone := _having("too few seeds", summaries):
        yield f"On one seed, {listed([_standing(s, d, baseline) for s, d in lone])}."
        yield "That is not settled: one seed cannot tell a gap from chance. Start with three."
    if same := _having("identical", summaries):
        names = listed([s.arm.label for s, _ in same])
        yield f"{names} gave exactly the same models as {baseline}."


def _unlike(baseline: str, summaries: list[ArmSummary]) -> Iterator[str]:
    """Arms from other folders or with settings of their own may have had another race."""
    baselines = {s.arm.cell_label: s for s in summaries if s.arm.name == baseline}
    found = []
    for summary in (s for s in summaries if s.difference):
        ours, theirs = summary.arm, baselines[summary.arm.cell_label].arm
        if ours.plan.rounds != theirs.plan.rounds:
            rounds = counted(ours.plan.rounds or 0, "round")
            found.append(f"{ours.label} had {rounds} against {theirs.plan.rounds}")
        data = {r.plan.seed: r.inputs["fingerprints"]["data"] for r in theirs.runs if r.inputs}
        own = {run.plan.seed: run.inputs["fingerprints"]["data"] for run in summary.runs}
        if any(data.get(seed, own[seed]) != own[seed] for seed in own):
            found.append(f"{ours.label} had other data")
    if found:
        yield f"Not all arms ran as {baseline} did: {listed(found)}."
    apart = [
        s.arm.label
        for s in summaries
        if (base := baselines.get(s.arm.cell_label))
        and (s.score != base.score or s.finals.keys().isdisjoint(base.finals))
    ]
    if apart:
        yield f"Not compared with {baseline}, for lack of a shared seed or score: {listed(apart)}."


def _references(baseline: str, summaries: list[ArmSummary]) -> Iterator[str]:
    if found := _having("reference", summaries):
        standings = listed([_standing(s, d, baseline) for s, d in found])
        yield f"For reference, on the same rows without their skew: {standings}."


def _failures(summaries: list[ArmSummary]) -> Iterator[str]:
    def where(counts: list[int]) -> str:
        pairs = [(s, count) for s, count in zip(summaries, counts, strict=True) if count]
        return listed([f"{s.arm.label} in {n} of {counted(len(s.runs), 'seed')}" for s, n in pairs])

    if any(counts := [len(s.idle_seeds) for s in summaries]):
        yield (
            f"Nothing was learned by {where(counts)}: such a run is no better than its untrained "
            "model or a constant guess."
        )
    if any(counts := [s.stopped for s in summaries]):
        yield (
            f"Training broke down and was stopped for {where(counts)}. "
            "Such a run counts with its last good model."
        )
    if any(counts := [sum(map(math.isnan, s.finals.values())) for s in summaries]):
        yield f"The final score is not finite for {where(counts)}, so there is no comparison."


def _edges(summaries: list[ArmSummary]) -> Iterator[str]:
    edges = [
        f"{s.arm.label} ({spelled({key: s.arm.plan.tuned[key] for key in keys})})"
        for s in summaries
        if (keys := s.arm.choice.keys_at_edge())
    ]
    if edges:
        yield (
            f"The best value lies at the edge of its grid for {listed(edges)}, "
            "so a wider grid may do better."
        )


def _gaps_in_the_record(results: Results) -> Iterator[str]:
    runs = results.runs
    if unfinished := sum(not (run.ended or run.damage) for run in runs):
        yield (
            f"{unfinished} of {len(runs)} runs are unfinished, and left out of the summary. "
            "The command that started them resumes them."
        )
    if undecided := [arm.label for arm in results.arms if not arm.choice.best]:
        yield f"The best values are not known yet for {listed(undecided)}."
    launches = results.manifest.launches
    kinds = {
        "devices": [launch["hardware"].get("device") for launch in launches],
        "processors": [launch["hardware"].get("processor") for launch in launches],
        "versions of torch": [launch["versions"].get("torch") for launch in launches],
    }
    for kind, values in kinds.items():
        if len(seen := sorted({str(value) for value in values if value})) > 1:
            yield f"The runs were made on several {kind}, which may round apart: {listed(seen)}."


def _damage(results: Results) -> tuple[list[str], list[str]]:
    """Return what to say of runs that cannot be read, and of those that only lack their model."""
    unread = [f"{run.plan.label} ({run.damage})" for run in results.runs if run.damage]
    lost = [
        f"{run.plan.label} ({found})"
        for run in results.runs
        if run.ended and (found := damage.in_model(run.store))
    ]
    again = " The study's command makes such runs again." * results.is_study
    return (
        [f"Damaged, and left out: {listed(unread, '; ')}.{again}"] if unread else [],
        [f"The scores stand, but the model is lost for {listed(lost, '; ')}.{again}"]
        if lost
        else [],
    )
