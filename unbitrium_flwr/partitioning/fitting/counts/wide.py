"""A table with a row for each client and a column for each class, or the other way round."""

import numpy as np
import pandas as pd

from unbitrium_flwr.partitioning.checks import listing
from unbitrium_flwr.partitioning.fitting.counts.count_cells import NO_ROWS, Counts, checked_counts
from unbitrium_flwr.partitioning.fitting.counts.options import NO_COLUMN, Layout
from unbitrium_flwr.partitioning.tables.cells import Table, first_of, is_untitled
from unbitrium_flwr.partitioning.tables.totals import total_rows
from unbitrium_flwr.partitioning.tables.values import (
    as_numbers,
    counts_up,
    is_number,
    refuse_double_spellings,
)

_AS_LONG = (
    "If a row is a sample, or a client's count of one class, name the columns with "
    "--client-column and --label-column, and --count-column if there is one."
)
# Fewer numbers may count up, or rise, by chance.
_FEWEST_ROW_NUMBERS, _FEWEST_RISING_IDS = 4, 8


def read_wide(table: Table, key: str | None, layout: Layout) -> Counts:
    """Read the counts. `key` is the column that names the rows, if that is known."""
    turned = layout.classes_in == "rows"
    row_is, column_is = ("class", "client") if turned else ("client", "class")
    numbers = as_numbers(table, [title for title in table.cells if title != key])
    words = (numbers.isna() & ~table.cells[numbers.columns].isin(NO_ROWS)).sum()
    text = [title for title in numbers if words[title] > numbers[title].count()]
    is_named = key is not None or layout.client_column == NO_COLUMN
    if not is_named:
        key = _key_column(table, numbers, text, "--label-column" if turned else "--client-column")
    text = [title for title in text if title != key]
    if table.has_header and key != "#1" and "#1" in numbers:
        text.append("#1")  # The index that pandas writes.
    numbers = numbers.drop(columns=[key, *text], errors="ignore")
    names = table.cells[key] if key else pd.Series("", table.cells.index)
    if numbers.shape[1] < 2:
        raise ValueError(f"expected a column of counts for each {column_is}. {_AS_LONG}")
    if table.has_header and (untitled := list(filter(is_untitled, numbers))):
        raise ValueError(
            f"column {untitled[0]} has no title. Give it one, or pass it to --ignore-columns."
        )

    counts = pd.DataFrame({t: checked_counts(table.cells[t], numbers[t]) for t in numbers})
    counts.index = numbers.index
    notes = [f"Left out column {listing(map(repr, text))}: no counts."] if text else []
    counts = _without_totals(counts, notes)
    names = names[counts.index]
    if (again := names.duplicated() & (names != "")).any():
        raise ValueError(f"{first_of(names, again)} has a row already. {_AS_LONG}")
    if layout.classes_in is None:
        _refuse_other_readings(table, counts, is_named)

    named_by = f", named in column {key!r}" if key else ""
    notes.insert(0, f"Each row is a {row_is}{named_by}. Each other column is a {column_is}.")
    classes = list(names if turned else counts) if (key if turned else table.has_header) else None
    refuse_double_spellings(classes or [], "class")
    return Counts(counts.to_numpy().T if turned else counts.to_numpy(), classes, notes)


def _key_column(table: Table, numbers: pd.DataFrame, text: list[str], option: str) -> str | None:
    """Find the column that names the rows, where only one can."""
    if len(text) > 1:
        raise ValueError(
            f"columns {listing(map(repr, text))} hold text. Say which of them names the rows "
            f"with {option}. {_AS_LONG}"
        )
    if text:
        return text[0]
    first, *others = numbers
    ids = numbers[first].dropna()  # The line of a total has no number.
    if not ids.is_unique or len(ids) < len(numbers) - 1:
        return None
    # The last of numbered columns may be their total.
    numbered = table.has_header and all(map(is_number, others[:-1] or others))
    if numbered and is_number(first):
        return None
    if numbered or (table.has_header and first == "#1") or _are_row_numbers(ids):
        return first
    if table.has_header or _are_rising_ids(ids):
        raise ValueError(
            f"column {first!r} has another number in each row, so it may hold ids or counts. "
            f"Pass {option} {first!r} if they are ids, or else --client-column none."
        )
    return None


def _are_row_numbers(column: pd.Series) -> bool:
    numbers = np.sort(column) if len(column) >= _FEWEST_RISING_IDS else column.to_numpy()
    return len(column) >= _FEWEST_ROW_NUMBERS and counts_up(numbers)


def _are_rising_ids(column: pd.Series) -> bool:
    return len(column) >= _FEWEST_RISING_IDS and bool((np.diff(column) > 0).all())


def _without_totals(counts: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    if lines := counts.index[total_rows(counts.to_numpy())].tolist():
        notes.append(f"Left out line {listing(lines)}: the total of others.")
    counts = counts.drop(index=lines)
    if titles := counts.columns[total_rows(counts.to_numpy().T)].tolist():
        notes.append(f"Left out column {listing(map(repr, titles))}: the total of others.")
        return counts.drop(columns=titles)
    # A slip in a few cells must not turn a total into a class, or into a client.
    for table, what, where in ((counts, "column", "line"), (counts.T, "line", "column")):
        sums = table.sum(axis=1)
        is_sum = (2 * table[sums > 0]).eq(sums[sums > 0], axis=0)
        if min(table.shape) > 2 and is_sum.mean().max() > 0.6:
            total = is_sum.mean().idxmax()
            raise ValueError(
                f"{what} {total} is the total of the others, except in {where} "
                f"{is_sum[total].idxmin()}. Correct that, or remove the total."
            )
    return counts


def _refuse_other_readings(table: Table, counts: pd.DataFrame, is_named: bool) -> None:
    """Refuse a table that may as well be of another layout."""
    as_it_is = "If every column of numbers is a class, pass --classes-in columns."
    rows, columns = counts.shape
    for title, column in counts.items():
        if _are_row_numbers(column) or _are_rising_ids(column):
            raise ValueError(
                f"column {title!r} looks like ids, not counts. Leave it out with "
                f"--ignore-columns, or name it with --client-column. {as_it_is}"
            )
    if is_named:
        return
    if table.has_header and columns > rows and not all(map(is_number, counts)):
        raise ValueError(
            f"with {rows} rows and {columns} columns, the table may be the other way round. If "
            f"each row is a class, pass --classes-in rows. {as_it_is}"
        )
    codes = [title for title, column in counts.items() if _are_codes(column)]
    if len(codes) >= max(2, columns / 3) and (table.has_header or columns <= 3):
        raise ValueError(
            f"columns {listing(map(repr, codes))} look like codes, not counts. "
            f"{_AS_LONG} {as_it_is}"
        )


def _are_codes(column: pd.Series) -> bool:
    """Codes repeat, and either have no gaps or come in blocks."""
    distinct = np.unique(column)
    in_blocks = int(np.count_nonzero(np.diff(column))) < len(distinct)
    gapless = int(distinct[0]) <= 1 and counts_up(distinct)
    return 1 < len(distinct) <= len(column) / (2 if in_blocks else 3) and (gapless or in_blocks)
