"""Know a total by its sum, whatever it is called."""

import numpy as np
from numpy.typing import NDArray


def total_rows(table: NDArray[np.int64]) -> list[int]:
    """Return the rows that add up others: a grand total anywhere, or subtotals throughout.

    >>> total_rows(np.array([[4, 6], [1, 2], [3, 4]]))
    [0]
    >>> total_rows(np.array([[1, 2], [3, 4], [4, 6], [5, 0], [0, 7], [5, 7], [9, 13]]))
    [2, 5, 6]
    """
    if len(table) < 3 or table.shape[1] < 2:
        return []
    whole, last = table.sum(axis=0), len(table) - 1
    grand = np.flatnonzero((2 * table == whole).all(axis=1))
    if len(grand) == 1:
        return grand.tolist()
    if (3 * table[last] == whole).all() and (found := _subtotals(table[:last])):
        return [*found, last]
    return _subtotals(table)


def _subtotals(table: NDArray[np.int64]) -> list[int]:
    """Return the rows that each add up the block above them, if such blocks fill the table."""
    found, start, block = [], 0, np.zeros(table.shape[1])
    for number, row in enumerate(table):
        if number > start and row.any() and np.array_equal(row, block):
            found.append(number)
            start, block = number + 1, np.zeros_like(block)
        else:
            block += row
    # Clients that are all alike would pass for blocks of one.
    return found if start == len(table) > 2 * len(found) else []
