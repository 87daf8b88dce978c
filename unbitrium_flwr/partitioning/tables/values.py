"""What a table's cells stand for: numbers, names, or nothing."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.tables.cells import Table, first_of

# How R, pandas, databases, spreadsheets and the UCI repository write a missing value.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "-", ".", "\u2013", "\u2014")
_OTHER_MARK = {".": ",", ",": "."}
_SAMPLED_CELLS = 100
_GAPS = " \xa0\u202f'\u2019"  # between thousands
_MINUS = "\u2212"


def _number_pattern(decimal: str) -> str:
    groups = "|".join(f"(?:[{marks}][0-9]{{3}})+" for marks in (_OTHER_MARK[decimal], _GAPS))
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{groups}))"
    return f"[-+{_MINUS}]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"


def as_text(column: pd.Series) -> pd.Series:
    """Return a column of any type as text, with "" for no value."""
    return column.astype(str).fillna("")


def is_missing(column: pd.Series) -> pd.Series:
    """Mark the cells that hold no value."""
    if pd.api.types.is_numeric_dtype(column):
        return column.isna()
    return as_text(column).str.lower().isin(MISSING)


def as_numbers(table: Table, titles: Iterable[str]) -> pd.DataFrame:
    """Return those columns as floats, with NaN where a cell is no number.

    A column's own cells say whether it has a decimal point or a decimal comma. Where they could
    have either, as "1,234" does, the other columns say it.
    """
    readings = {title: _readings(table.cells[title]) for title in titles}
    leads = {
        title: np.isnan(comma).sum() - np.isnan(point).sum()
        for title, (point, comma) in readings.items()
    }
    numbers = {}
    for title, (point, comma) in readings.items():
        lead = leads[title] or sum(leads.values())
        unsure = (point != comma) & ~np.isnan(point)
        # Semicolons are the mark of a language that writes decimal commas.
        if not lead and table.separator == ";" and unsure.any():
            raise ValueError(
                f"{first_of(table.cells[title], unsure)} may have decimals or thousands. Save "
                "the table without separators of thousands, or with commas between its cells."
            )
        numbers[title] = comma if lead < 0 else point
    return pd.DataFrame(numbers, index=table.cells.index, dtype=np.float64)


def _readings(column: pd.Series) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Read a column with a decimal point, and with a decimal comma."""
    if pd.api.types.is_numeric_dtype(column):
        return (column.to_numpy(np.float64, na_value=np.nan),) * 2
    text = as_text(column)
    with suppress(pa.ArrowInvalid):  # Most columns are plain numbers, which Arrow reads fastest.
        plain = np.array(pa.array(text.mask(text == "", "nan")).cast(pa.float64()))
        if text.head(_SAMPLED_CELLS).str.contains(r"\.(?:\d{1,2}$|\d{4})").any():
            return plain, np.full(len(plain), np.nan)
        if not text.str.contains(".", regex=False).any():
            return plain, plain
    codes, distinct = text.factorize()
    readings = []
    for decimal in _OTHER_MARK:
        valid = distinct.where(distinct.str.fullmatch(_number_pattern(decimal)), "nan")
        digits = valid.str.replace(f"[{_OTHER_MARK[decimal]}{_GAPS}]", "", regex=True)
        digits = digits.str.replace(",", ".").str.replace(_MINUS, "-")
        readings.append(digits.to_numpy(object).astype(np.float64)[codes])
    return readings[0], readings[1]


def is_number(text: str) -> bool:
    """Say whether one cell is a number, with either decimal mark."""
    return any(re.fullmatch(_number_pattern(decimal), text) for decimal in _OTHER_MARK)


def counts_up(numbers: NDArray[np.float64]) -> bool:
    """Say whether each number is one more than the last, as row numbers are."""
    return bool((np.diff(numbers) == 1).all())


def as_names(
    column: pd.Series, what: str, *, is_label: bool
) -> tuple[NDArray[np.int64], list[str]]:
    """Return each cell's position among the column's names, and those names in order.

    A client keeps its spelling, so that "007" and the region "NA" stay what they are.
    """
    text = as_text(column)
    codes, distinct = text.factorize(sort=True)
    marks = distinct.str.lower().isin(MISSING)
    numbers = np.asarray(pd.to_numeric(distinct.to_numpy(object), errors="coerce"), np.float64)
    numbered = not np.isnan(numbers[~marks]).any()
    absent = (marks if is_label or numbered else distinct == "")[codes]
    if absent.any():
        raise ValueError(
            f"{first_of(text, absent)} is no {what}; {absent.sum():,} of {len(text):,} rows have "
            "none. Fill them in, or remove those rows."
        )
    names = list(distinct)
    if not numbered:
        refuse_double_spellings(names, what)
        return codes, names
    # A column of whole numbers that once had a gap is saved as 1.0, 2.0.
    names = [re.sub(r"\.0+$", "", name) for name in names]
    order = sorted(set(zip(numbers, names, strict=True)))
    place = {name: number for number, (_, name) in enumerate(order)}
    return np.array([place[name] for name in names])[codes], list(place)


def refuse_double_spellings(names: Sequence[str], what: str) -> None:
    """Refuse "Bee" beside "bee". Single letters may differ by case, as in handwriting data."""
    spellings = defaultdict(list)
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).split())
        spellings[plain.casefold().rstrip(".") if len(plain) > 1 else plain].append(name)
    for first, *others in spellings.values():
        if others:
            raise ValueError(
                f"{first!r} and {others[0]!r} look like one {what}. Spell it one way or, if they "
                "are two, let them differ by more than case, spaces or a full stop."
            )
