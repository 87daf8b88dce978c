"""A table for a terminal, for LaTeX and for a spreadsheet. Users' names stay text in each."""

import re
import textwrap
import unicodedata
from typing import Any

import pandas as pd
from rich import box
from rich.table import Table
from rich.text import Text

from unbitrium_flwr.report.tables.rows import NAMING_COLUMNS, Rows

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
    "†": r"$^\dagger$",
    "²": r"$^2$",
    "µ": r"$\mu$",
} | {character: "\\" + character for character in "&%$#_{}"}
# pdfLaTeX stops at a Greek letter. Unicode spells lambda without its b.
_LATEX |= {
    letter: "$\\{}$".format(unicodedata.name(letter).split()[-1].lower().replace("md", "mbd"))
    for letter in map(chr, range(0x3B1, 0x3CA))
} | {"\N{GREEK SMALL LETTER OMICRON}": "o"}
_TEXT_COLUMNS = (*NAMING_COLUMNS, "Best values")


def terminal_table(rows: Rows, width: int) -> Table:
    """Return as many of the first columns as fit. The page has them all."""
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    columns: list[str] = []
    needed = 0
    for column in rows[0]:
        widest = max(map(len, [*column.split(), *(row[column] for row in rows)]))
        is_text = column in _TEXT_COLUMNS
        needed += (min(widest, 14) if is_text else widest) + 2
        if needed > width + 2 and len(columns) > 3:
            break
        columns.append(column)
        table.add_column(Text(column), overflow="fold", width=None if is_text else widest)
    for row in rows:
        table.add_row(*(Text(row[column]) for column in columns))
    return table


def latex_table(rows: Rows, caption: str) -> str:
    """Return a booktabs table, which shrinks if it is wider than the text."""
    header, *body = (
        " & ".join(cells) + r" \\"
        for cells in [map(_stacked, rows[0]), *(map(_escape_latex, row.values()) for row in rows)]
    )
    alignment = "".join("l" if column in _TEXT_COLUMNS else "r" for column in rows[0])
    lines = [
        r"% Needs \usepackage{booktabs, graphicx}",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_escape_latex(caption)}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _stacked(title: str) -> str:
    lines = [_escape_latex(line) for line in textwrap.wrap(title, 12, break_long_words=False)]
    return r"\shortstack[r]{" + r"\\".join(lines) + "}" if lines[1:] else lines[0]


def _escape_latex(text: str) -> str:
    between_minus_signs = re.split(r"(?<![\w-])-(?=\d)", text)
    return "$-$".join(part.translate(str.maketrans(_LATEX)) for part in between_minus_signs)


def csv_text(table: pd.DataFrame) -> str:
    """Return CSV in which a spreadsheet takes no name for a formula."""

    def as_text(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value

    texts = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    safe = table.assign(**{name: table[name].map(as_text) for name in texts})
    return safe.rename(columns=as_text).to_csv(index=False, lineterminator="\n")
