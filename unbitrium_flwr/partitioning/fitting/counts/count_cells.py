"""From cells to counts of rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.allocation.sizes import MAX_ROWS
from unbitrium_flwr.partitioning.tables.cells import first_of

NO_ROWS = ("", "-", "\u2013", "\u2014")


@dataclass(frozen=True)
class Counts:
    """Clients x classes counts, with a line for each thing that the reading settled."""

    table: NDArray[np.int64]
    class_names: list[str] | None
    notes: list[str]


def are_counts(cells: pd.Series, numbers: pd.Series) -> pd.Series:
    """Mark the cells that are numbers of rows. "1.000" may be one or a thousand, so it is not."""
    whole = numbers.between(0, MAX_ROWS) & (numbers % 1 == 0)
    unsure = (numbers < 1000) & cells.str.fullmatch(r"[1-9]\d{0,2}[.,]000")
    return (whole & ~unsure) | cells.isin(NO_ROWS)


def checked_counts(cells: pd.Series, numbers: pd.Series) -> NDArray[np.int64]:
    """Return a column's counts, or name the first cell that is none."""
    if not (sound := are_counts(cells, numbers)).all():
        raise ValueError(
            f"{first_of(cells, ~sound)} is not a count. Write whole numbers of rows, from 0 to "
            f"{MAX_ROWS:,}, and no shares; or leave the column out with --ignore-columns. For a "
            "table with a row for each sample, pass --client-column and --label-column."
        )
    return numbers.fillna(0).to_numpy(np.int64)
