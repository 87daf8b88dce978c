"""A study's tables."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from unbitrium_flwr.report.runs import Results, as_cells, tuned_values
from unbitrium_flwr.report.statistics import CONFIDENCE
from unbitrium_flwr.report.summary import TARGET_SHARE, ArmSummary
from unbitrium_flwr.report.tables.rows import Rows, aligned
from unbitrium_flwr.report.wording import (
    counted,
    heading,
    in_table,
    in_text,
    in_words,
    is_share,
    listed,
    spelled,
)

EDGE_MARK = "†"


def summary_lines(results: Results, summaries: Sequence[ArmSummary]) -> list[dict[str, Any]]:
    """Return the lines of `summary.csv`."""
    tuned, seeds = results.tuned_keys, len(results.manifest.tuning_seeds)
    return [summary.row(tuned, seeds) for summary in summaries]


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
        asked = [m.rpartition(":")[2] for m in summary.arm.plan.settings.get("metrics", [])]
        drift = "stopped" * (summary.stopped == len(summary.runs))
        if line["relative-drift"] is not None:
            drift = f"{line['relative-drift']:.3g} {line['severity']}"
        rows.append(
            _names(summary, with_flags=True)
            | {
                "Best values": ", ".join(chosen),
                heading(name): in_table(name, summary.final) + (deviation and f" ± {deviation}"),
                "Difference" + " (points)" * is_share(name): difference,
                **{
                    heading(other): in_table(other, line.get(f"final-{other}"))
                    for other in (*asked, worst)
                    if other != name
                },
                "Target": in_text(name, summary.target)
                if several_targets and summary.target
                else "",
                "Rounds to target": _rounds_to_target(line) if summary.target is not None else "",
                "Drift": drift,
            }
        )
    return aligned(rows)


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
        rounds += f" ({line['reached-target']} of {line['seeds']} seeds)"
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
    return aligned(by_client) if any(len(row) > 2 for row in by_client) else [], aligned(further)


def tuning_lines(results: Results) -> list[dict[str, Any]]:
    """Return the lines of `tuning.csv`: each candidate, with its validation score."""
    tuned = results.tuned_keys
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
    return aligned(rows)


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
    if last > 1 and any(s.arm.plan.settings.get("eval-every", 1) > 1 for s in summaries):
        when = f"averaged over those of the last {last} rounds that were scored"
    seeds = max(len(summary.runs) for summary in summaries)
    over = "on one seed" if seeds == 1 else f"mean ± standard deviation over {seeds} seeds"
    scores = listed(list(dict.fromkeys(in_words(summary.score.name) for summary in summaries)))
    sentences = [f"Test {scores} {when}: {over}."]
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
