"""Read clients' label counts from a CSV file as people and spreadsheets save it."""

import csv
import re
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np

from unbitrium_flwr.partitioning.allocation.max_flow import Ints
from unbitrium_flwr.partitioning.allocation.sizes import MAX_ROWS
from unbitrium_flwr.partitioning.checks import listing
from unbitrium_flwr.partitioning.csv_table import (
    CLIENT_TITLE,
    LABEL_TITLE,
    NUMERIC,
    Row,
    counts_up,
    find_table,
)
from unbitrium_flwr.partitioning.sampler import MAX_CELLS

MAX_BYTES = 200_000_000
_SIZE_TITLE = re.compile(
    r"(grand )?totals?|sum|all|size|n|counts?|rows|(n|num|total)?[ _-]?(samples|examples)",
    re.IGNORECASE,
)
# Three digits after a point may be thousands or decimals, so they match neither pattern.
_WHOLE = re.compile(r"\+?(\d+)(?:[.,](?:0{1,2}|0{4,}))?")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'\s])\d{3}(?:\2\d{3})*)(?:[.,]0{1,2})?")
_EXPONENT = re.compile(r"\d+(\.\d+)?e\+?\d{1,2}", re.IGNORECASE)


def read_counts(path: Path) -> tuple[Ints, list[str] | None]:
    """Return a file's clients x classes counts, and the class names if it gives them.

    The file has a row for each client and a column for each class; or the other way round,
    with "class" in its corner; or the columns client, label and, optionally, count.
    """
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes.")
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
        header, rows = find_table(text)
        if len(rows) < 2:
            raise ValueError("expected a row for each of at least 2 clients.")
        label = next(
            (i for i, title in enumerate(header or []) if LABEL_TITLE.fullmatch(title)), -1
        )
        if header is None or label < 0:
            return _read_wide(header, rows)
        if label == 0 and not any(title and CLIENT_TITLE.fullmatch(title) for title in header):
            counts, _ = _read_wide(["client", *header[1:]], rows)
            return counts.T, [row.cells[0] for row in rows[: len(counts)]]
        return _read_long(header, rows, label)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


def _count(cell: str, line: int) -> int:
    """Read one count. Empty means none."""
    if cell in ("", "-"):
        return 0
    value = -1.0
    if whole := _WHOLE.fullmatch(cell):
        value = float(whole[1])
    elif (grouped := _GROUPED.fullmatch(cell)) and not re.fullmatch(r"\d+\.\d{3}", cell):
        value = float(grouped[1].replace(grouped[2], ""))
    elif _EXPONENT.fullmatch(cell):
        value = float(cell)
    if not (0 <= value <= MAX_ROWS and value.is_integer()):
        raise ValueError(
            f"line {line}: {cell!r} is not a count. Write whole numbers of rows in plain digits, "
            f"from 0 to {MAX_ROWS:,}, and no shares."
        )
    return int(value)


def _read_long(header: list[str], rows: list[Row], label: int) -> tuple[Ints, list[str]]:
    client, count = _long_columns(header, label)
    tally: Counter[tuple[str, str]] = Counter()
    for line, cells in rows:
        key = cells[client], cells[label]
        if all(key):
            tally[key] += 1 if count is None else _count(cells[count], line)
        elif any(key) or (count is not None and cells[count].isdecimal()):
            raise ValueError(f"line {line} has no client or no label.")
    clients = {name: i for i, name in enumerate(dict.fromkeys(who for who, _ in tally))}
    names = sorted({name for _, name in tally})
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    _check_distinct(names)
    if len(clients) * len(names) > MAX_CELLS:
        raise ValueError(f"{len(clients):,} clients x {len(names):,} labels is over {MAX_CELLS:,}.")
    column = {name: i for i, name in enumerate(names)}
    counts = np.zeros((len(clients), len(names)), np.int64)
    for (who, name), total in tally.items():
        counts[clients[who], column[name]] = total
    return counts, names


def _long_columns(header: list[str], label: int) -> tuple[int, int | None]:
    """Find the client's column and, if there is one, the count's."""
    others = [i for i, title in enumerate(header) if title and i != label]
    counts = [i for i in others if _SIZE_TITLE.fullmatch(header[i])]
    others = [i for i in others if i not in counts]
    clients = [i for i in others if CLIENT_TITLE.fullmatch(header[i])] or others
    if len(clients) != 1 or len(counts) > 1 or (len(others) > 1 and not counts):
        raise ValueError(f"expected the columns client, label and count, not {listing(header)}.")
    return clients[0], counts[0] if counts else None


def _read_wide(header: list[str] | None, rows: list[Row]) -> tuple[Ints, list[str] | None]:
    known: dict[str, int] = {}
    columns, names = [], []
    numbered = header is not None and len(header) > 2 and all(map(str.isdecimal, header[1:]))
    for number, cells in enumerate(zip(*(row.cells for row in rows), strict=True)):
        title, distinct = header[number] if header else None, dict.fromkeys(cells)
        written = [cell for cell in distinct if cell not in ("", "-")]
        is_id = number == 0 or len(distinct) == len(cells)
        if written and not any(map(NUMERIC.fullmatch, written)):
            continue
        if title is not None and is_id and CLIENT_TITLE.fullmatch(title):
            continue
        if number == 0 and numbered and not NUMERIC.fullmatch(title or ""):
            continue
        if number == 0 and len(cells) > 3 and counts_up(cells):
            raise ValueError(
                "the first column counts up like client numbers. Name it 'client' in a header."
            )
        if title == "":
            raise ValueError(f"column {number + 1} has numbers but no name in the header.")
        for cell in distinct:
            if cell not in known:
                known[cell] = _count(cell, rows[cells.index(cell)].line)
        columns.append(list(map(known.__getitem__, cells)))
        names.append(title or "")
    counts = np.array(columns, np.int64).reshape(len(columns), len(rows)).T
    counts, names = _without_totals(counts, names)
    if header is None:
        return counts, None
    _check_distinct(names)
    return counts, names


def _without_totals(counts: Ints, names: list[str]) -> tuple[Ints, list[str]]:
    """Drop a last row, and a last or so-named column, that is the sum of the others."""
    if len(counts) > 3 and (2 * counts[-1] == counts.sum(axis=0)).all():
        counts = counts[:-1]
    sizes = counts.sum(axis=1)
    for number, name in enumerate(names):
        last = number == len(names) - 1
        if len(names) > 2 and (last or _SIZE_TITLE.fullmatch(name)):
            if (2 * counts[:, number] == sizes).all():
                return np.delete(counts, number, axis=1), names[:number] + names[number + 1 :]
            if re.search("total|samples|examples", name, re.IGNORECASE):
                raise ValueError(f"column {name!r} is not the sum of the others. Fix or remove it.")
    return counts, names


def _check_distinct(names: list[str]) -> None:
    plain = [unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names]
    spellings = Counter(plain)
    twice = [name for name, key in zip(names, plain, strict=True) if spellings[key] > 1]
    # "A" and "a" are two classes in handwriting data, but longer names are a slip.
    if len(set(names)) < len(names) or any(len(name) > 1 for name in twice):
        raise ValueError(f"a class appears twice ({listing(twice)}). Give each class one name.")
