"""Read clients' label counts from a table. What is not plain, the user names."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from unbitrium_flwr.partitioning.checks import listing
from unbitrium_flwr.partitioning.fitting.counts.count_cells import Counts
from unbitrium_flwr.partitioning.fitting.counts.long import read_long
from unbitrium_flwr.partitioning.fitting.counts.options import NO_COLUMN, Layout
from unbitrium_flwr.partitioning.fitting.counts.wide import read_wide
from unbitrium_flwr.partitioning.tables.cells import Table, naming, read_table
from unbitrium_flwr.partitioning.tables.values import as_text, is_number

__all__ = ["Counts", "Layout", "read_counts"]

MAX_BYTES = 200_000_000


def read_counts(path: Path, layout: Layout = Layout()) -> Counts:  # noqa: B008
    """Return a file's clients x classes counts, and how they were read."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes.")
    with naming(path):
        table = read_table(path)
        if table.has_header or _starts_with_header(table, layout):
            table = table.with_header()
        ignored = [table.column(title, "--ignore-columns") for title in layout.ignore_columns]
        table = replace(table, cells=table.cells.drop(columns=ignored).apply(as_text))
        if min(table.cells.shape) < 2:
            raise ValueError("expected at least 2 clients and 2 classes.")
        counts = _read(table, layout)
    if table.skipped_lines:
        counts.notes.append(f"Left out line {listing(table.skipped_lines)}: a title or a note.")
    _refuse_percentages(counts, layout, path)
    return counts


def _read(table: Table, layout: Layout) -> Counts:
    def column(given: str | None, option: str, *usual: str) -> str | None:
        if given is None:
            return next(filter(None, map(table.find, usual)), None)
        return None if given == NO_COLUMN else table.column(given, f"--{option}-column")

    client = column(layout.client_column, "client", "client")
    label = column(layout.label_column, "label", "label", "class")
    count = column(layout.count_column, "count", "count")
    if (client and client in (label, count)) or (label and label == count):
        raise ValueError("the client, the label and the count each need a column of their own.")
    if layout.classes_in == "rows":
        return read_wide(table, label, layout)
    if layout.classes_in == "columns" or not (label or layout.count_column):
        return read_wide(table, client, layout)
    if client and label:
        return read_long(table, client, label, count, layout)
    if label == table.cells.columns[0] and table.cells[label].is_unique and not layout.label_column:
        return read_wide(table, label, replace(layout, classes_in="rows"))
    raise ValueError(
        f"name the columns with --client-column and --label-column, from: {table.titles()}. "
        "If each row is a class and each column a client, pass --classes-in rows."
    )


def _starts_with_header(table: Table, layout: Layout) -> bool:
    """Say whether the first line holds titles, where these may be the numbers of classes."""
    corner, *others = table.cells.iloc[0]
    if layout.header is not None:
        return layout.header
    if any(title and not is_number(title) for title in others):
        return True
    if corner.casefold() in ("client", "label", "class"):
        return True
    if corner in (layout.client_column, layout.label_column, *layout.ignore_columns):
        return True
    numbers = [corner, *others] if is_number(corner) else others
    # Two classes may be titled 0 and 1, and more may start at 1.
    for start in range(min(2, len(numbers) - 1)):
        if numbers == [str(start + step) for step in range(len(numbers))]:
            return True
    if is_number(corner):
        return False
    raise ValueError(
        f"line {table.cells.index[0]} ({listing(table.cells.iloc[0], 4)}) may number the classes "
        "or be a client. Pass --header or --no-header."
    )


def _refuse_percentages(counts: Counts, layout: Layout, path: Path) -> None:
    # Each share that was rounded may be off by half a point.
    rounding = np.minimum(np.count_nonzero(counts.table, axis=1) // 2, 5)
    if not layout.not_percentages and (abs(counts.table.sum(axis=1) - 100) <= rounding).all():
        raise ValueError(
            f"{path}: every client's numbers add up to about 100, as percentages do. A fit needs "
            "counts: multiply by each client's size. If these are counts, pass --not-percentages."
        )
