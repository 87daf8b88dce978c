"""Read clients' label counts from a CSV file as people and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.checks import listing
from unbitrium_flwr.partitioning.sampler import MAX_CELLS
from unbitrium_flwr.partitioning.sizes import MAX_ROWS

MAX_BYTES = 500_000_000
_SEPARATORS = ",;\t| "
_CLIENT = re.compile(
    r"(client|user|partition|node|site|device|hospital|participant)s?[ _-]?(id|name|number|no)?"
    r"|c?id|name|index|#|unnamed: 0|",
    re.IGNORECASE,
)
_LABEL = re.compile(r"(label|class|category|target)[ _-]?(id|name)?", re.IGNORECASE)
_TOTAL = re.compile(
    r"(grand |sub)?totals?:?|sum|all|size|n|counts?|rows|(n|num)?[ _-]?(samples|examples)",
    re.IGNORECASE,
)
_TOTAL_ROW = re.compile(r"(grand |sub)?totals?:?|sum", re.IGNORECASE)
_NUMERIC = re.compile(r"[-+]?\d[\d.,'\s]*(e[-+]?\d+)?%?|-?", re.IGNORECASE)
_WHOLE = re.compile(r"\+?(\d+)(?:[.,](?:0{1,2}|0{4,}))?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\s])\d{3}(?:\1\d{3})*")
_EXPONENT = re.compile(r"\d+(\.\d+)?e\+?\d{1,2}", re.IGNORECASE)


class Row(NamedTuple):
    """The cells of one line of the file."""

    line: int
    cells: list[str]


def read_counts(path: Path) -> tuple[NDArray[np.int64], list[str] | None]:
    """Return a file's clients x classes counts, and the class names if it has a header.

    The file has a row for each client and a column for each class, or it has the columns
    client, label and count (or client and label alone, with a row for each sample).
    """
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes.")
    try:
        header, rows = _find_table(_split(path.read_text(encoding="utf-8-sig")))
        if header and len(header) <= 3 and any(map(_LABEL.fullmatch, header)):
            return _read_long(header, rows)
        return _read_wide(header, rows)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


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


def _filled(row: Row) -> int:
    return len(row.cells) - row.cells.count("")


def _find_table(rows: list[Row]) -> tuple[list[str] | None, list[Row]]:
    """Return the header, if any, and the data: no titles, notes, totals or empty columns."""

    def is_note(row: Row) -> bool:
        first = next(cell for cell in row.cells if cell)
        return first.startswith(("# ", "sep=")) or (_filled(row) == 1 and not first.isdecimal())

    def is_comment(row: Row) -> bool:
        return row.cells[0].startswith("# ") and len(row.cells) != width

    if not rows:
        raise ValueError("the file is empty.")
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    # numpy.savetxt puts "# " before its header.
    rows = [
        Row(row.line, [row.cells[0].removeprefix("# "), *row.cells[1:]])
        for row in rows
        if not is_comment(row)
    ]
    rows = [row for row in rows if not is_note(row)]
    if len(rows) < 2:
        raise ValueError("expected a row for each client and a column for each class.")
    # The header is the last of the lines without numbers, unless the classes are numbers.
    start = next((i for i, row in enumerate(rows) if _has_numbers(row)), 1)
    if start + 1 < len(rows) and _is_numbered_header(rows[start]):
        start += 1
    header, body = (rows[start - 1] if start else None), rows[start:]
    titles = [cell.casefold() for cell in header.cells] if header else None
    body = [
        row
        for row in body
        if not _TOTAL_ROW.fullmatch(next(cell for cell in row.cells if cell))
        and not (titles and row.cells[0].casefold() == titles[0] and row.cells == header.cells)
    ]
    table = [header, *body] if header else body
    used = [i for i in range(max(len(row.cells) for row in table)) if _has_text(table, i)]
    for row in table:
        if len(row.cells) <= used[-1]:
            raise ValueError(
                f"line {row.line} has {len(row.cells)} cells, but other lines have "
                f"{used[-1] + 1}. Give every line the same columns."
            )
    table = [Row(row.line, [row.cells[i] for i in used]) for row in table]
    return (table[0].cells, table[1:]) if header else (None, table)


def _has_text(table: list[Row], column: int) -> bool:
    return any(len(row.cells) > column and row.cells[column] for row in table)


def _has_numbers(row: Row) -> bool:
    cells = [cell for cell in row.cells if cell]
    return any(map(_NUMERIC.fullmatch, cells[1:]))


def _is_numbered_header(row: Row) -> bool:
    """Whether the line is like "client,0,1,2" or "0,1,2", and not a client's counts."""
    cells = [cell for cell in row.cells if cell]
    if _CLIENT.fullmatch(cells[0]) or not all(map(_NUMERIC.fullmatch, cells[2:])):
        return True
    numbers = cells if cells[0].isdecimal() else cells[1:]
    counting = ([str(first + i) for i in range(len(numbers))] for first in (0, 1))
    return numbers in counting and (len(numbers) > 2 or numbers[0] == "0")


def _count(cell: str, line: int) -> int:
    """Read one count. Empty means none."""
    if cell in ("", "-"):
        return 0
    if whole := _WHOLE.fullmatch(cell):
        value = float(whole[1])
    elif (grouped := _GROUPED.fullmatch(cell)) and (grouped[1] != "." or cell.count(".") > 1):
        value = float(cell.replace(grouped[1], ""))
    elif _EXPONENT.fullmatch(cell):
        value = float(cell)
    else:
        value = -1.0
    if not (0 <= value <= MAX_ROWS and value.is_integer()):
        raise ValueError(
            f"line {line}: {cell!r} is not a count. Write whole numbers of rows in plain digits, "
            f"from 0 to {MAX_ROWS:,}, and no shares."
        )
    return int(value)


def _read_long(header: list[str], rows: list[Row]) -> tuple[NDArray[np.int64], list[str]]:
    label = next(i for i, title in enumerate(header) if _LABEL.fullmatch(title))
    others = [i for i in range(len(header)) if i != label]
    others.sort(key=lambda i: (bool(_TOTAL.fullmatch(header[i])), not _CLIENT.fullmatch(header[i])))
    if not others or _TOTAL.fullmatch(header[others[0]]):
        raise ValueError(f"expected the columns client, label and count, not {listing(header)}.")
    tally: Counter[tuple[str, str]] = Counter()
    for line, cells in rows:
        if not (cells[others[0]] and cells[label]):
            raise ValueError(f"line {line} has no client or no label.")
        tally[cells[others[0]], cells[label]] += _count(cells[others[1]], line) if others[1:] else 1
    clients = {name: i for i, name in enumerate(dict.fromkeys(client for client, _ in tally))}
    names = sorted({name for _, name in tally})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    if len(clients) * len(names) > MAX_CELLS:
        raise ValueError(f"{len(clients):,} clients x {len(names):,} labels is over {MAX_CELLS:,}.")
    column = {name: i for i, name in enumerate(names)}
    counts = np.zeros((len(clients), len(names)), np.int64)
    for (client, name), count in tally.items():
        counts[clients[client], column[name]] = count
    return counts, names


def _read_wide(
    header: list[str] | None, rows: list[Row]
) -> tuple[NDArray[np.int64], list[str] | None]:
    if len(rows) < 2:
        raise ValueError("expected a row for each of at least 2 clients.")
    columns = list(zip(*(row.cells for row in rows), strict=True))
    titles = header or [None] * len(columns)
    known: dict[str, int] = {}
    table, names = [], []
    for number, (title, cells) in enumerate(zip(titles, columns, strict=True)):
        distinct = set(cells)
        is_text = not any(cell and _NUMERIC.fullmatch(cell) for cell in distinct - {"-"})
        if (is_text and distinct - {"", "-"}) or (title is not None and _CLIENT.fullmatch(title)):
            continue
        if number == 0 and _counts_up(cells):
            raise ValueError(
                "the first column counts up like client numbers. Name it 'client' in a header."
            )
        for cell in distinct - known.keys():
            known[cell] = _count(cell, rows[cells.index(cell)].line)
        table.append([known[cell] for cell in cells])
        names.append(title or "")
    counts = np.array(table, np.int64).reshape(len(table), len(rows)).T
    totals = [i for i in range(len(names)) if (2 * counts[:, i] == counts.sum(axis=1)).all()]
    totals = totals[-1:] if len(names) > 2 else []
    counts = np.delete(counts, totals, axis=1)
    names = [name for i, name in enumerate(names) if i not in totals]
    return counts, names if header else None


def _counts_up(cells: tuple[str, ...]) -> bool:
    first = int(cells[0]) if cells[0].isdecimal() else 0
    return len(cells) > 3 and all(cell == str(first + i) for i, cell in enumerate(cells))
