"""A CSV or Parquet file as a data set."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.tables.cells import Table, first_of, naming, read_table
from unbitrium_flwr.partitioning.tables.values import (
    as_names,
    as_numbers,
    as_text,
    is_missing,
    is_number,
)
from unbitrium_flwr.training.data.dataset import Dataset, Targets
from unbitrium_flwr.training.data.sources.features import encode_features

_TRAINING = ("train", "training", "val", "valid", "validation", "dev")
_TEST = ("test", "testing")
_TEST_EVERY = 5
# Whole numbers with more values than this are classes only if they are numbered without gaps.
_MOST_FREE_CLASSES = 20


def load_table(
    path: Path,
    targets: Targets,
    label_column: str = "",
    client_column: str = "",
    split_column: str = "",
    ignore_columns: Sequence[str] = (),
) -> Dataset:
    """Read a table with a row for each example. docs/data.md gives the rules."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no table at {path.absolute()}; check data-dir")
    with naming(path):
        table = read_table(path).with_header()
        if all(map(is_number, table.cells)) and not label_column:
            raise ValueError("the first line holds numbers. Add a line that names the columns.")
        if not (label_column or table.find("label")):
            raise ValueError(f"set label-column to one of: {table.titles()}.")
        label = table.column(label_column or "label", "label-column")
        client = client_column and table.column(client_column, "client-column")
        if label == client:
            raise ValueError("label-column and client-column must differ.")
        ignored = [table.column(title, "ignore-columns") for title in ignore_columns]
        others = [title for title in table.cells if title not in (label, client, *ignored)]
        split = table.column(split_column, "split-column") if split_column else None
        split = split or next((t for t in others if _names_splits(table.cells[t])), None)
        features = [title for title in others if title != split]

        numbers = as_numbers(table, [*features, label])
        if _ends_in_total(numbers):
            table, numbers = replace(table, cells=table.cells[:-1]), numbers[:-1]
        labels, class_names = _labels(table.cells[label], numbers[label], targets)
        clients, client_names = np.zeros(len(labels), np.int64), None
        if client:
            clients, client_names = as_names(table.cells[client], "client", is_label=False)
        test = _marked_as_test(table, split) if split else _every_fifth(clients, labels)
        inputs, feature_names = encode_features(table.cells, numbers[features], ~test)
        data = Dataset.of(
            (inputs[~test], labels[~test]),
            (inputs[test], labels[test]),
            class_names,
            *((clients[~test], clients[test]) if client else ()),
        )
    names = client_names and [client_names[int(code)] for code in data.client_names or ()]
    return replace(data, client_names=names, feature_names=feature_names)


def _ends_in_total(numbers: pd.DataFrame) -> bool:
    """Say whether the last row is a spreadsheet's total: wherever it has a number, the sum."""
    last = numbers.iloc[-1].dropna()
    sums, sizes = numbers[last.index][:-1].sum(), numbers[last.index][:-1].abs().max()
    return bool(np.allclose(last, sums, rtol=1e-4, atol=0) and (last.abs() > sizes).any())


def _labels(
    cells: pd.Series, numbers: pd.Series, targets: Targets
) -> tuple[NDArray[Any], list[str] | None]:
    """Return class numbers with the classes' names, or real targets."""
    if (missing := is_missing(cells)).any():
        raise ValueError(
            f"{first_of(cells, missing)} is no label; {missing.sum():,} of {len(cells):,} rows "
            "have none. Fill them in, or remove those rows."
        )
    words = numbers.isna()
    doubt = _why_not_classes(cells[~words], numbers[~words]) if words.mean() < 0.5 else None
    if targets == "values" or (targets == "auto" and doubt):
        if words.any():
            raise ValueError(f"{first_of(cells, words)} is not a number, as a target must be.")
        return numbers.to_numpy(), None
    if doubt:
        raise ValueError(
            f'{doubt}. Set task = "regression", or give the classes names that are not numbers.'
        )
    if not words.any() and not pd.api.types.is_bool_dtype(cells):
        cells = numbers.astype(np.int64)
    codes, names = as_names(cells, "class", is_label=True)
    if len(names) < 2 or (len(names) > _MOST_FREE_CLASSES and 2 * len(names) > len(codes)):
        raise ValueError(
            f"column {cells.name!r} has {len(names):,} different values in {len(codes):,} rows, "
            "so it holds no classes. Check label-column."
        )
    return codes, names


def _why_not_classes(cells: pd.Series, numbers: pd.Series) -> str | None:
    if (fractions := numbers % 1 != 0).any():
        return f"{first_of(cells, fractions)} is a real number, not a class"
    distinct, lowest, highest = numbers.nunique(), numbers.min(), numbers.max()
    if distinct > _MOST_FREE_CLASSES and not (lowest in (0, 1) and highest - lowest < distinct):
        return (
            f"column {cells.name!r} has {distinct:,} different numbers from {lowest:g} to "
            f"{highest:g}, like a quantity and unlike classes"
        )
    return None


def _names_splits(column: pd.Series) -> bool:
    if column.iloc[:1].astype(str).str.lower().isin(_TRAINING + _TEST).any():
        words = as_text(column).str.lower()
        return bool(words.isin(_TRAINING + _TEST).all() and words.isin(_TEST).any())
    return False


def _marked_as_test(table: Table, split: str) -> NDArray[np.bool_]:
    words = as_text(table.cells[split]).str.lower()
    if (unknown := ~words.isin(_TRAINING + _TEST)).any():
        raise ValueError(f"{first_of(words, unknown)} is none of train, validation and test.")
    test = words.isin(_TEST).to_numpy()
    if test.all() or not test.any():
        raise ValueError(f"column {split!r} must mark some rows as train and some as test.")
    return test


def _every_fifth(clients: NDArray[np.int64], labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Hold out a fifth of each client's rows, across its labels; the same rows for every seed."""
    # RandomState, because NumPy promises that its stream never changes.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    order = np.lexsort((shuffled, labels, clients))
    test = np.zeros(len(labels), bool)
    test[order[_TEST_EVERY // 2 :: _TEST_EVERY]] = True
    test &= np.bincount(clients)[clients] > 1  # A client's only row stays with it.
    if not test.any():
        raise ValueError("the rows, or each client's, are too few to hold any out for testing.")
    return test
