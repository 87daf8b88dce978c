"""The report's tables, as rows of text by column title."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from unbitrium_flwr.report.runs import Results, StoredRun, as_cells, tuned_values
from unbitrium_flwr.report.statistics import CONFIDENCE
from unbitrium_flwr.report.summary import TARGET_SHARE, ArmSummary
from unbitrium_flwr.report.wording import (
    counted,
    heading,
    in_table,
    in_text,
    in_words,
    is_share,
    spelled,
)

Rows = list[dict[str, str]]
EDGE_MARK = "†"
_COUNTS = {
    "Rejected replies": "drift-rejected",
    "Failed clients": "drift-failed",
    "Discarded rounds": "control-discarded",
}
# These have a column or a figure of their own.
_SHOWN_APART = re.compile(
    r"round|seconds|control-.*|drift-(severity|clients|rejected|failed|stopped|withheld)"
    r"|(relative-|normalized-)?drift-(mean|max|std|layer/.*)"
)


def summary_lines(results: Results, summaries: Sequence[ArmSummary]) -> list[dict[str, Any]]:
    """Return the lines of `summary.csv`."""
    tuned = list(dict.fromkeys(key for run in results.runs for key in run.plan.tuned))
    return [summary.row(tuned, len(results.manifest.tuning_seeds)) for summary in summaries]


def main_rows(summaries: Sequence[ArmSummary], lines: Sequence[Mapping[str, Any]]) -> Rows:
    """Return the table for a paper."""
    several_targets = len({summary.target for summary in summaries}) > 1
    rows = []
    for summary, line in zip(summaries, lines, strict=True):
        name, worst = summary.score.name, f"worst-10-{summary.score.name}"
        edges = summary.arm.choice.keys_at_edge()
        chosen = [
            spelled({k: v}) + EDGE_MARK * (k in edges) for k, v in summary.arm.plan.tuned.items()
        ]
        deviation = in_table(name, line[f"final-{name}-std"])
        difference = in_table(name, line["difference"], "+")
        if line["difference-low"] is not None:
            low, high = (in_table(name, line[f"difference-{end}"], "+") for end in ("low", "high"))
            difference += f" [{low}, {high}]"
        drift = "stopped" * (summary.stopped == len(summary.runs))
        if line["relative-drift"] is not None:
            drift = f"{line['relative-drift']:.3g} {line['severity']}"
        rows.append(
            _names(summary, with_flags=True)
            | {
                "Best values": ", ".join(chosen),
                heading(name): in_table(name, summary.final) + (deviation and f" ± {deviation}"),
                "Difference" + " (points)" * is_share(name): difference,
                heading(worst): in_table(worst, line.get(f"final-{worst}")),
                "Target": in_text(name, summary.target)
                if several_targets and summary.target
                else "",
                "Rounds to target": _rounds_to_target(line) if summary.target is not None else "",
                "Drift": drift,
            }
        )
    return _aligned(rows)


def _names(summary: ArmSummary, *, with_flags: bool = False) -> dict[str, str]:
    counts = {"stopped": summary.stopped, "learned nothing": len(summary.idle_seeds)}
    flags = [f"{count} {what}" for what, count in counts.items() if count]
    if (ended := len(summary.runs)) < len(summary.arm.runs):
        flags.append(f"{ended} of {len(summary.arm.runs)} seeds")
    note = f" ({', '.join(flags)})" if flags and with_flags else ""
    return {"Sweep": summary.arm.cell_label, "Arm": summary.arm.name + note}


def _rounds_to_target(line: Mapping[str, Any]) -> str:
    rounds = "not reached" if line["rounds-to-target"] is None else f"{line['rounds-to-target']:g}"
    if 0 < line["reached-target"] < line["seeds"]:
        rounds += f" ({line['reached-target']} of {line['seeds']})"
    return rounds


def score_rows(
    summaries: Sequence[ArmSummary], lines: Sequence[Mapping[str, Any]]
) -> tuple[Rows, Rows]:
    """Return the scores by client and cluster, and all further figures."""
    by_client, further = [], []
    for summary, line in zip(summaries, lines, strict=True):
        name = summary.score.name
        scores = {other: line[f"final-{other}"] for other in summary.other_scores()}
        clients = [other for other in scores if re.match(r"client-|worst-10-|cluster-\d+-", other)]
        cells = {other: (heading(other), in_table(other, value)) for other, value in scores.items()}
        by_client.append(_names(summary) | dict(cells.pop(other) for other in clients))
        steps = line["local-steps"]
        further.append(
            _names(summary)
            | {
                f"Best round's {in_words(name)}" + " (%)" * is_share(name): in_table(
                    name, line[f"best-{name}"]
                )
            }
            | dict(cells.values())
            | {"Local steps": "" if steps is None else f"{steps:,.0f}"}
        )
    return _aligned(by_client) if any(len(row) > 2 for row in by_client) else [], _aligned(further)


def tuning_lines(results: Results) -> list[dict[str, Any]]:
    """Return the lines of `tuning.csv`: each candidate, with its validation score."""
    tuned = list(dict.fromkeys(key for run in results.runs for key in run.plan.tuned))
    score = next((run.score for run in results.runs if run.inputs), None)
    return [
        {
            "arm": arm.name,
            **arm.cell,
            **tuned_values(candidate.runs[0], tuned),
            score.on_validation: candidate.validation,
            "chosen": candidate is arm.choice.best,
        }
        for arm in results.arms
        for candidate in arm.choice.candidates
        if score and len(arm.choice.candidates) > 1
    ]


def tuning_rows(results: Results) -> Rows:
    """Return each candidate's validation score."""
    name = next((run.score.on_validation for run in results.runs if run.inputs), "validation")
    rows = [
        {
            "Sweep": arm.cell_label,
            "Arm": arm.name,
            "Values": spelled(as_cells(candidate.values)),
            heading(name): in_table(name, candidate.validation) or "unfinished",
            "Chosen": "yes" if candidate is arm.choice.best else "",
        }
        for arm in results.arms
        for candidate in arm.choice.candidates
        if len(arm.choice.candidates) > 1
    ]
    return _aligned(rows)


def own_metrics(runs: Sequence[StoredRun]) -> list[str]:
    """Return the metrics that a deployment's app reported, and those of ours without a place."""
    keys = dict.fromkeys(key for run in runs for row in run.rounds for key in row)
    return [k for k in keys if not _SHOWN_APART.fullmatch(k) and any(r.series(k) for r in runs)]


def latest_rows(results: Results) -> Rows:
    """Return each run's totals, and the latest value of each of its metrics."""
    rows = []
    for arm in results.arms:
        for run in (run for run in arm.runs if run.rounds):
            name = arm.label + f", seed {run.plan.seed}" * (len(arm.runs) > 1)
            row = {"Run": name, "Rounds": f"{run.rounds[-1]['round']:,}"}
            for title, key in _COUNTS.items():
                row[title] = f"{sum(counts.values()):,.0f}" if (counts := run.series(key)) else ""
            for key in ("drift-mean", "relative-drift-mean", *own_metrics([run])):
                if series := run.series(key):
                    row[f"{key} "] = in_table("", series[max(series)])  # Not one of our titles.
            rows.append(row)
    return _aligned(rows)


def used_settings(results: Results) -> dict[str, str]:
    """Return the values of each setting that had an effect on a run in the table."""
    values: dict[str, dict[str, None]] = {}
    for run in (run for arm in results.arms for run in arm.runs if run.rounds):
        for key, value in as_cells(run.plan.settings).items():
            if key not in run.plan.unused and value not in ("", "[]", "{}", None):
                text = str(value).lower() if isinstance(value, bool) else str(value)
                values.setdefault(key, {})[text] = None
    return {key: ", ".join(seen) for key, seen in values.items()}


def caption(results: Results, summaries: Sequence[ArmSummary]) -> str:
    """Say what the main table's figures are."""
    manifest, name = results.manifest, summaries[0].score.name
    last = manifest.last_rounds
    when = "after the last round" if last == 1 else f"averaged over the last {last} rounds"
    seeds = max(len(summary.runs) for summary in summaries)
    over = "on one seed" if seeds == 1 else f"mean ± standard deviation over {seeds} seeds"
    sentences = [f"Test {in_words(name)} {when}: {over}."]
    if any(summary.difference for summary in summaries):
        intervals = (
            f", with {CONFIDENCE:.0%} t intervals "
            "that hold for all comparisons at once (Bonferroni)"
        )
        sentences.append(
            f"Differences are from {manifest.baseline}, paired by seed{intervals * (seeds > 1)}."
        )
    if any(len(summary.arm.choice.candidates) > 1 for summary in summaries):
        on = f"{len(manifest.tuning_seeds)} of the " if len(manifest.tuning_seeds) < seeds else ""
        sentences.append(
            f"Each arm's best values were chosen by validation {in_words(name)}, "
            f"on {on}{counted(seeds, 'seed')}."
        )
    if any(summary.arm.choice.keys_at_edge() for summary in summaries):
        sentences.append(f"{EDGE_MARK} marks a value at the edge of its grid.")
    targets = {summary.target for summary in summaries}
    if len(targets) > 1:
        sentences.append(f"Each target is {TARGET_SHARE:.0%} of what was learned on its data.")
    elif (target := targets.pop()) is not None:
        sentences.append(f"The target is {in_text(name, target)}.")
    return " ".join([*sentences, "Rounds to target and relative drift are medians."])


def _aligned(rows: Rows) -> Rows:
    """Give all rows the same columns, less those that are empty throughout."""
    titles = dict.fromkeys(title for row in rows for title in row)
    filled = [title for title in titles if any(row.get(title) for row in rows)]
    return [{title: row.get(title, "") for title in filled} for row in rows]
