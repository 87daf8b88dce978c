"""From a file to a table of cells."""

import csv
import gzip
import io
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from unbitrium_flwr.partitioning.checks import listing, suggestion

PARQUET_SUFFIXES = (".parquet", ".pq")
_SEPARATORS = ",;\t| "
_SAMPLED_LINES = 200


@dataclass(frozen=True)
class Table:
    """A file's cells. Those of a CSV file are text, and "" where they are empty.

    The index holds line numbers, and its name says so: "line", or "row" in a Parquet file.
    """

    cells: pd.DataFrame
    has_header: bool
    separator: str = ","
    skipped_lines: tuple[int, ...] = ()

    def with_header(self) -> Self:
        """Take the first line for the columns' titles. One without a title gets "#NUMBER"."""
        if self.has_header:
            return self
        first, body = self.cells.iloc[0], self.cells.iloc[1:]
        titles = [title or f"#{number}" for number, title in enumerate(first, 1)]
        if twice := [title for title, times in Counter(titles).items() if times > 1]:
            raise ValueError(f"line {first.name} names the column {twice[0]!r} twice.")
        if not first.iloc[0].isdecimal():  # Files that were joined repeat their header.
            alike = body[body.iloc[:, -1] == first.iloc[-1]]
            body = body.drop(alike.index[(alike == first).all(axis=1)])
        if body.empty:
            raise ValueError("there is a header, but no row below it.")
        return replace(self, cells=body.set_axis(titles, axis=1), has_header=True)

    def find(self, title: str) -> str | None:
        """Return the column of that title, in any case."""
        alike = [name for name in self.cells if name.casefold() == title.strip().casefold()]
        return title if title in self.cells else next(iter(alike), None)

    def column(self, title: str, option: str) -> str:
        """Return the column that an option names, or refuse."""
        if found := self.find(unicodedata.normalize("NFC", title)):
            return found
        raise ValueError(f"{option}: there is no column {title!r}. {suggestion(title, self.cells)}")

    def titles(self) -> str:
        """List the columns, for a message."""
        return listing(self.cells, most=20)


def is_untitled(title: str) -> bool:
    """Say whether a column has only its number for a title."""
    return title.startswith("#") and title[1:].isdecimal()


def first_of(column: pd.Series, where: pd.Series | np.ndarray) -> str:
    """Name the first cell that is marked, for a message."""
    marked = column[where]
    return f"{column.index.name} {marked.index[0]}, column {column.name!r}: {str(marked.iloc[0])!r}"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before whatever is wrong with it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (ValueError, csv.Error, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: {error}") from error


def read_table(path: Path) -> Table:
    """Read a Parquet file, or a CSV file without its margins, title lines and notes."""
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return _read_parquet(path)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        # numpy.savetxt puts "# " before its header.
        text = unicodedata.normalize("NFC", file.read()).removeprefix("# ")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text. Save it as 'CSV UTF-8'.")
    separator = max(_SEPARATORS, key=lambda candidate: _agreement(text, candidate))
    cells, widths = _even_lines(text, separator) or _any_lines(text, separator)
    cells = cells.set_axis(widths.index.rename("line")).apply(lambda column: column.str.strip())
    return _without_margins(cells, widths, separator)


def _even_lines(text: str, separator: str) -> tuple[pd.DataFrame, pd.Series] | None:
    """Let Arrow read a file whose every line is a row of one width. It is much faster."""
    first = text[: text.find("\n")]
    names = [str(number) for number in range(len(next(_rows(first, separator), ())))]
    # Arrow misses a quote that follows a space, and accepts one that the last line leaves open.
    if separator == " " or len(names) < 2 or ' "' in text or _ends_in_open_quote(text, separator):
        return None
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(text.encode()),
            arrow_csv.ReadOptions(column_names=names),
            arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != text.rstrip("\n").count("\n") + 1:
        return None
    return table.to_pandas(), pd.Series(len(names), pd.RangeIndex(1, len(table) + 1))


def _ends_in_open_quote(text: str, separator: str) -> bool:
    last = text.rstrip("\n").rpartition("\n")[2]
    return len(list(_rows(f"{last}\nnext", separator))) == 1


def _any_lines(text: str, separator: str) -> tuple[pd.DataFrame, pd.Series]:
    # pandas pads a short line in silence, so the lines are measured apart.
    reader = _rows(text, separator)
    measured = [(reader.line_num, len(row)) for row in reader]
    widths = pd.Series(dict(measured), dtype=np.int64)
    if widths.empty or widths.max() < 2:
        raise ValueError("expected a table with columns, separated by commas, semicolons or tabs.")
    cells = pd.read_csv(
        io.StringIO(text),
        sep=separator,
        names=range(widths.max()),
        dtype=str,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    return cells, widths


def _rows(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _agreement(text: str, separator: str) -> tuple[bool, int, int]:
    """Score a separator by the number of lines that it cuts into equally many cells."""
    rows = list(islice(_rows(text[: csv.field_size_limit()], separator), _SAMPLED_LINES))
    widths = Counter(len(row) for row in rows if len(row) > 1)
    lines, width = max(((lines, width) for width, lines in widths.items()), default=(0, 0))
    return separator != " " and 2 * lines >= sum(map(bool, rows)), lines, width


def _without_margins(cells: pd.DataFrame, widths: pd.Series, separator: str) -> Table:
    filled = cells != ""
    per_line = filled.sum(axis=1)
    if not per_line.any():
        raise ValueError("the table is empty.")
    # The header is the first line that fills over half of the columns.
    usual = per_line[per_line > 0].quantile(0.75, interpolation="higher")
    inside = (2 * per_line > usual).cummax() & (per_line > 0)
    if usual > 2:
        inside &= ~_are_notes(cells.loc[:, filled[inside].any().idxmax()], per_line)
    used = filled[inside].any().to_numpy()
    width = widths[inside].mode().max()
    too_short = widths < min(width, np.flatnonzero(used)[-1] + 1)
    ragged = inside & (too_short | filled.iloc[:, width:].any(axis=1))
    if ragged.any():
        raise ValueError(
            f"line {ragged.idxmax()} has {widths[ragged.idxmax()]} cells, but most lines have "
            f"{width}. Give every line the same columns, and put quotes around a cell that "
            f"holds {separator!r}."
        )
    table = cells.loc[inside, used]
    skipped = tuple(cells.index[~inside & (per_line > 0)])
    titles = [f"#{number}" for number in range(1, table.shape[1] + 1)]
    return Table(table.set_axis(titles, axis=1), False, separator, skipped)


def _are_notes(first: pd.Series, per_line: pd.Series) -> pd.Series:
    """Mark lines with nothing but words of their own in the first column: comments, or a footer."""
    alone = (per_line == 1) & first.str.contains("[^-+.,0-9]") & ~first.duplicated()
    below = (alone | (per_line == 0))[::-1].cummin()[::-1]
    return alone & (below | first.str.startswith("#"))


def _read_parquet(path: Path) -> Table:
    with path.open("rb") as file:
        cells = pd.read_parquet(file)
    cells = cells.reset_index(drop=not any(cells.index.names)).rename(columns=str)
    if cells.empty:
        raise ValueError("the table is empty.")
    return Table(cells.set_axis(pd.RangeIndex(1, len(cells) + 1, name="row")), has_header=True)
