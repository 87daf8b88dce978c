"""What the report says of runs that have no seeds and no test score to compare."""

import re
from collections.abc import Iterator, Sequence

from unbitrium_flwr.metrics import Severity
from unbitrium_flwr.report.runs import Results, StoredRun
from unbitrium_flwr.report.tables.rows import NAMING_COLUMNS, Rows, aligned
from unbitrium_flwr.report.wording import counted, in_table, listed

CAPTION = "Counts are totals. Each metric has its latest value."
_TOTALS = {
    "drift-rejected": "Rejected replies",
    "drift-failed": "Failed clients",
    "drift-withheld": "Withheld models",
    "control-discarded": "Discarded rounds",
    "control-rolled-back": "Rollbacks",
    "dry-run-discarded": "Rounds that a dry run would discard",
}
_OURS = re.compile(r"(relative-|normalized-)?(drift|aggregate|privacy)-.*")
_NOT_DRAWN_APART = re.compile(r".*drift-(mean|std)|drift-(max|noise)|aggregate-step|privacy-delta")
_IN_OUR_FIGURES = re.compile(
    r"round|seconds|(control|dry-run)-.*|(normalized-)?drift-(layer|band)/.*"
    r"|drift-(severity|clients|rejected|failed|stopped|withheld)"
)


def named_runs(results: Results) -> dict[str, StoredRun]:
    """Return each run by a name that tells it from the others."""
    return {
        arm.label + f", seed {run.plan.seed}" * (len(arm.runs) > 1): run
        for arm in results.arms
        for run in arm.runs
    }


def metrics_to_draw(runs: Sequence[StoredRun]) -> list[str]:
    """Return the app's metrics, and those of ours that no other figure shows."""
    return [k for k in _metrics(runs) if not (_OURS.fullmatch(k) and _NOT_DRAWN_APART.fullmatch(k))]


def _metrics(runs: Sequence[StoredRun]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for row in reversed(run.rounds) for key in row)
    shown = [k for k in keys if not _IN_OUR_FIGURES.fullmatch(k) and any(r.series(k) for r in runs)]
    return sorted(shown, key=lambda key: bool(_OURS.fullmatch(key)))


def latest_rows(results: Results) -> Rows:
    """Return a column for each run, with its totals and each metric's latest value."""
    runs = {
        name + " " * (name in NAMING_COLUMNS): run
        for name, run in named_runs(results).items()
        if run.rounds
    }
    rows = [{"Metric": "Rounds"} | {n: f"{run.rounds[-1]['round']:,}" for n, run in runs.items()}]
    for key, title in _TOTALS.items():
        totals = {name: f"{run.total(key):,.0f}" for name, run in runs.items() if run.series(key)}
        rows.append({"Metric": title} | totals)
    for key in _metrics(list(runs.values())):
        rows.append({"Metric": key} | {n: _latest_text(run, key) for n, run in runs.items()})
    return aligned([row for row in rows if len(row) > 1])


def _latest_text(run: StoredRun, key: str) -> str:
    """A value that has stopped coming, as one does that is no longer finite, says when it did."""
    if not (series := run.series(key)):
        return ""
    last = max(series)
    return in_table("", series[last]) + f" (round {last:,})" * (last < run.rounds[-1]["round"])


def state_of(name: str, run: StoredRun) -> list[str]:
    """Say where a run stands, and what has happened in it."""
    if not run.rounds:
        return [f"{name} has no round to show."]
    rounds = counted(run.rounds[-1]["round"], "round")
    if reason := run.outcome.get("reason"):
        progress = f"was stopped after {rounds}: {str(reason).rstrip('.')}"
    elif run.ended:
        progress = f"ended after {rounds}"
    else:
        progress = f"has stored {rounds}" + f" of {run.plan.rounds or 0:,}" * bool(run.plan.rounds)
    return [" ".join([f"{name} {progress}.", *_drift(run)]), *_events(run)]


def _drift(run: StoredRun) -> Iterator[str]:
    if drifts := run.series("relative-drift-mean"):
        last = max(drifts)
        severity = Severity.of(drifts[last], run.band_edges).label
        noise = ", with its noise for privacy," * (last in run.series("drift-noise"))
        yield f"Mean relative drift{noise} was {drifts[last]:.3g} ({severity}) in round {last:,}."
    elif steps := run.series("relative-aggregate-step"):
        last = max(steps)
        yield (
            f"The clients' drift was not measured. In round {last:,} their aggregate moved by "
            f"{steps[last]:.3g} of the model's norm."
        )


def _events(run: StoredRun) -> Iterator[str]:
    if rejected := int(run.total("drift-rejected")):
        replies = rejected + int(run.total("drift-clients"))
        yield f"Replies rejected: {rejected:,} of {replies:,}, in {_when(run, 'drift-rejected')}."
    sentences = {
        "drift-failed": "Clients failed or stayed silent in",
        "drift-withheld": "The new model was withheld in",
        "control-discarded": "The controller discarded",
        "dry-run-discarded": "In its dry run, the controller would have discarded",
    }
    for key, beginning in sentences.items():
        if run.total(key):
            yield f"{beginning} {_when(run, key)}."
    if run.series("dry-run-discarded") and not run.total("dry-run-discarded"):
        yield "In its dry run, the controller would have kept every round."
    if any(list(run.series("control-ignored").values())[-1:]):
        yield "The clients ignore the controller's settings."
    if spent := run.series("privacy-epsilon"):
        last = max(spent)
        delta = run.series("privacy-delta").get(last, 0)
        yield f"The privacy spent is epsilon {spent[last]:.3g} at delta {delta:g}."


def _when(run: StoredRun, key: str) -> str:
    rounds = [str(number) for number, count in run.series(key).items() if count]
    return f"round{'s' * (len(rounds) > 1)} {listed(rounds)}"
