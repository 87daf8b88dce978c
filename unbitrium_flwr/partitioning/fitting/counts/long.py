"""A table with a row for each sample, or for each client and class."""

import numpy as np

from unbitrium_flwr.partitioning.allocation.request import MAX_CELLS
from unbitrium_flwr.partitioning.checks import listing
from unbitrium_flwr.partitioning.fitting.counts.count_cells import (
    Counts,
    are_counts,
    checked_counts,
)
from unbitrium_flwr.partitioning.fitting.counts.options import Layout
from unbitrium_flwr.partitioning.tables.cells import Table
from unbitrium_flwr.partitioning.tables.totals import total_rows
from unbitrium_flwr.partitioning.tables.values import as_names, as_numbers

_FEWEST_SAMPLES = 4


def read_long(table: Table, client: str, label: str, count: str | None, layout: Layout) -> Counts:
    """Add up each client's rows of each class."""
    cells, weights = table.cells, np.ones(len(table.cells), np.int64)
    each = f"as many samples as column {count!r} says" if count else "one sample"
    notes = [f"Clients are in column {client!r} and classes in {label!r}. A row is {each}."]
    if count:
        weights = checked_counts(cells[count], as_numbers(table, [count])[count])
        unnamed = (cells[[client, label]] == "").any(axis=1).to_numpy()
        if (total := unnamed & (2 * weights == weights.sum())).any():
            notes.append(f"Left out line {cells.index[total][0]}: the total of the others.")
            cells, weights = cells[~total], weights[~total]
    who, clients = as_names(cells[client], "client", is_label=False)
    what, classes = as_names(cells[label], "class", is_label=True)
    if len(clients) * len(classes) > MAX_CELLS:
        raise ValueError(
            f"{len(clients):,} clients x {len(classes):,} classes is over the limit of "
            f"{MAX_CELLS:,}. Check --client-column and --label-column."
        )
    counts = np.zeros((len(clients), len(classes)), np.int64)
    np.add.at(counts, (who, what), weights)
    if count:
        if totals := total_rows(counts)[-1:]:
            notes.append(f"Left out the client {clients[totals[0]]!r}: the total of the others.")
            counts = np.delete(counts, totals, axis=0)
        if totals := total_rows(counts.T)[-1:]:
            notes.append(f"Left out the class {classes.pop(totals[0])!r}: the total of the others.")
            counts = np.delete(counts, totals, axis=1)
    elif layout.count_column is None:
        _refuse_unnamed_counts(table, counts[counts > 0], (client, label))
    return Counts(counts, classes, notes)


def _refuse_unnamed_counts(table: Table, tallies: np.ndarray, taken: tuple[str, str]) -> None:
    """Samples would not give every client just a few rows of each class, or equally many."""
    if tallies.max() >= _FEWEST_SAMPLES and tallies.min() < tallies.max():
        return
    numbers = as_numbers(table, table.cells.columns.drop(list(taken)))
    found = [
        title
        for title in numbers
        if numbers[title].any() and are_counts(table.cells[title], numbers[title]).any()
    ]
    if found:
        raise ValueError(
            f"column {listing(map(repr, found))} may hold counts. Name it with --count-column, "
            "or pass --count-column none if each row is one sample."
        )
