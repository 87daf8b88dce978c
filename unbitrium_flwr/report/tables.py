"""The summary as people read it: on the page, in LaTeX, in a spreadsheet and on the terminal."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.table import Table
from rich.text import Text

from unbitrium_flwr.report.statistics import CONFIDENCE, ArmSummary

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "μ": r"$\mu$",
    "µ": r"$\mu$",
} | {character: "\\" + character for character in "&%$#_{}"}
_BRIEF_COLUMNS = (
    "Sweep",
    "Arm",
    "Accuracy (%)",
    "Difference (points)",
    "Rounds to target",
    "Drift",
)


def readable_rows(summaries: Sequence[ArmSummary]) -> list[dict[str, str]]:
    """Return each summary as text by column title."""
    return [
        ({"Sweep": summary.cell_label} if summary.cell_label else {}) | _readable(summary.row())
        for summary in summaries
    ]


def _readable(row: Mapping[str, Any]) -> dict[str, str]:
    accuracy = f"{row['final-accuracy'] * 100:.2f}"
    if row["final-accuracy-std"] is not None:
        accuracy += f" ± {row['final-accuracy-std'] * 100:.2f}"
    difference = "" if row["difference"] is None else f"{row['difference'] * 100:+.2f}"
    if row["difference-low"] is not None:
        difference += f" [{row['difference-low'] * 100:+.2f}, {row['difference-high'] * 100:+.2f}]"
    rounds = "not reached" if row["rounds-to-target"] is None else f"{row['rounds-to-target']:g}"
    if 0 < row["reached-target"] < row["seeds"]:
        rounds += f" ({row['reached-target']} of {row['seeds']})"
    drift = f"{row['relative-drift']:.3g} {row['severity']}" if row["severity"] else "not reported"
    return {
        "Arm": row["arm"] + (f" ({row['stopped']} stopped)" if row["stopped"] else ""),
        "Accuracy (%)": accuracy,
        "Best (%)": f"{row['best-accuracy'] * 100:.2f}",
        "Difference (points)": difference,
        "Target (%)": f"{row['target-accuracy'] * 100:.1f}",
        "Rounds to target": rounds,
        "Local steps": f"{row['local-steps']:,.0f}",
        "Drift": drift,
        "Recommended action": row["action"] or "",
    }


def caption(baseline: str) -> str:
    """Say what the table's figures are."""
    return (
        "Final test accuracy: mean ± standard deviation over seeds. Differences are from "
        f"{baseline}, paired by seed, with {CONFIDENCE:.0%} t intervals that hold for all "
        "comparisons at once (Bonferroni). Rounds to target and relative drift are medians."
    )


def terminal_table(rows: Sequence[Mapping[str, str]]) -> Table:
    """Return the main columns, for a terminal."""
    columns = [column for column in _BRIEF_COLUMNS if column in rows[0]]
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    for column in columns:
        # On two lines, the titles leave room for the rows in 80 characters.
        title = "\n".join(column.rsplit(" ", 1))
        table.add_column(title, overflow="fold", no_wrap=column == "Difference (points)")
    for row in rows:
        table.add_row(*(Text(row[column]) for column in columns))
    return table


def latex_table(rows: Sequence[Mapping[str, str]], baseline: str) -> str:
    """Return the main columns as a booktabs table."""
    columns = [column for column in _BRIEF_COLUMNS if column in rows[0]]
    header, *body = (
        " & ".join(map(_escape_latex, cells)) + r" \\"
        for cells in [columns, *([row[column] for column in columns] for row in rows)]
    )
    alignment = "".join("l" if column in ("Sweep", "Arm") else "r" for column in columns)
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_escape_latex(caption(baseline))}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def csv_text(table: pd.DataFrame) -> str:
    """Return CSV in which a spreadsheet takes no name for a formula."""

    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value

    texts = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    safe = table.assign(**{name: table[name].map(as_text) for name in texts})
    return safe.to_csv(index=False, lineterminator="\n")
