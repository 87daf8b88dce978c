"""Find the table in a CSV file: past separators, titles, notes, totals and empty cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

NUMERIC = re.compile(r"[-+]?\d[\d.,'\s]*(e[-+]?\d+)?%?|-?", re.IGNORECASE)
CLIENT_TITLE = re.compile(
    r"(client|user|partition|node|site|device|hospital|participant)s?[ _-]?(id|name|number|no)?"
    r"|c?id|.*[ _-]id|name|index|#|unnamed: 0|",
    re.IGNORECASE,
)
LABEL_TITLE = re.compile(r"(labels?|class|classes|category)[ _-]?(id|name)?", re.IGNORECASE)
_TOTAL_ROW = re.compile(r"((grand |sub)?totals?|sum|all):?", re.IGNORECASE)
_SEPARATORS = ",;\t| "


class Row(NamedTuple):
    """The cells of one line of the file."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        """The cells that are not empty."""
        return list(filter(None, self.cells))


def find_table(text: str) -> tuple[list[str] | None, list[Row]]:
    """Return the header, if there is one, and the rows of data, all of one width."""
    rows = [row for row in _split(text) if not _is_note(row)]
    if len(rows) < 2:
        raise ValueError("expected a row for each client and a column for each class.")
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    rows = [row for row in rows if len(row.cells) == width or not row.cells[0].startswith("# ")]
    # numpy.savetxt puts "# " before its header.
    rows[0].cells[0] = rows[0].cells[0].removeprefix("# ")
    if rows[0].cells[0] == "#" and len(rows[0].cells) > width:
        del rows[0].cells[0]
    used = sorted({i for row in rows for i, cell in enumerate(row.cells) if cell})
    start = _header_position(rows, used)
    table = rows[start or 0 :]
    for row in table:
        if len(row.cells) != width and (
            len(row.cells) <= used[-1] < width or any(row.cells[width:])
        ):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} cells, but most lines have {width}. "
                "Give every line the same columns."
            )
    if len(used) < width or any(len(row.cells) != width for row in table):
        table = [Row(row.line, [row.cells[i] for i in used if i < width]) for row in table]
    header = None if start is None else table.pop(0).cells
    named = header is not None and not NUMERIC.fullmatch(header[0] or "unnamed")
    return header, [
        row
        for row in table
        if not _TOTAL_ROW.fullmatch(row.filled[0]) and not (named and row.cells == header)
    ]


def _split(text: str) -> list[Row]:
    """Split into cells at the separator on which most lines agree, and drop empty lines."""
    sample = [line.strip(" ") for line in text.split("\n", 200)[:200] if line.strip()]

    def agreement(separator: str) -> tuple[bool, int, int]:
        rows = csv.reader(sample, delimiter=separator, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        width, lines = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
        return separator != " " and 2 * lines >= len(sample), lines, width

    separator = max(_SEPARATORS, key=agreement)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _is_note(row: Row) -> bool:
    filled = row.filled
    return len(filled) == 1 and not NUMERIC.fullmatch(filled[0])


def _header_position(rows: list[Row], used: list[int]) -> int | None:
    """Find the header: the first line that fills the table's columns, unless it is a client."""
    for position, row in enumerate(rows[:-1]):
        first = row.cells[used[0]] if len(row.cells) > used[0] else ""
        if len(row.filled) + (not first) >= len(used):
            below = ["".join(other.cells[used[0] :][:1]) for other in rows[position + 1 :]]
            # A table's index, as pandas writes it, has no title.
            corner = not first and (counts_up(below[:4]) or not NUMERIC.fullmatch(below[0]))
            return position if corner or _names_classes(row.filled) else None
    return None


def _names_classes(cells: list[str]) -> bool:
    """Whether a line is like "id,cat,dog", "client,3,7" or "0,1,2", and not a client's counts."""
    if CLIENT_TITLE.fullmatch(cells[0]) or LABEL_TITLE.fullmatch(cells[0]):
        return True
    numbers = [cell for cell in cells if NUMERIC.fullmatch(cell)]
    if len(numbers) < 2:
        return True
    return counts_up(numbers) and (numbers[0] == "0" or (numbers[0] == "1" and len(numbers) > 2))


def counts_up(cells: Sequence[str]) -> bool:
    """Whether the cells are consecutive whole numbers."""
    first = int(cells[0]) if cells[0].isdecimal() else 0
    return all(cell == str(first + i) for i, cell in enumerate(cells))
