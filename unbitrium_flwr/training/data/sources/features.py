"""Turn a table's columns into a model's inputs, by what the training rows hold."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.tables.cells import first_of
from unbitrium_flwr.partitioning.tables.values import (
    as_text,
    counts_up,
    is_missing,
    refuse_double_spellings,
)

MAX_CATEGORIES = 1000
MAX_VALUES = 2_000_000_000
# Numbers beside words, as in 1, 2 and "3+", are categories if there are no more than this.
_MOST_MIXED_CATEGORIES = 10
_AMOUNT = "-?[$€£¥] ?[-0-9.,]+|[-0-9.,]+ ?[%$€£¥]"
_LEAVE_OUT = "leave the column out with ignore-columns."

Features = dict[str, NDArray[np.generic]]


def encode_features(
    cells: pd.DataFrame, numbers: pd.DataFrame, training: NDArray[np.bool_]
) -> tuple[NDArray[np.float32], list[str]]:
    """Return the inputs that the columns of `numbers` make, and a name for each."""
    features: list[tuple[str, NDArray[np.generic]]] = []
    for title in numbers:
        features += _encode(cells[title], numbers[title], training).items()
        if len(features) * len(cells) > MAX_VALUES:
            raise ValueError(
                f"with column {title!r}, the inputs are over the limit of {MAX_VALUES:,} values; "
                + _LEAVE_OUT
            )
    if not features:
        raise ValueError("no column is left for the model's inputs.")
    names, columns = zip(*features, strict=True)
    return np.array(columns, np.float32).T, list(names)


def _encode(cells: pd.Series, numbers: pd.Series, training: NDArray[np.bool_]) -> Features:
    if cells.dtype.kind in "mM":
        raise ValueError(f"column {cells.name!r} holds times. Make them numbers, or {_LEAVE_OUT}")
    missing = numbers.isna()
    words = missing & ~is_missing(cells) if missing.any() else missing
    if not words.any():
        return {} if _is_index(numbers) else _standardized(numbers, training)
    if words.sum() <= numbers.count() and cells.nunique() > _MOST_MIXED_CATEGORIES:
        raise ValueError(
            f"{first_of(cells, words)} is not a number, but most of the column is. Correct it, "
            f"empty it if it is missing, or {_LEAVE_OUT}"
        )
    text = as_text(cells).mask(missing & ~words, "")
    if text[words].str.fullmatch(_AMOUNT).all():
        raise ValueError(f"{first_of(cells, words)} has a unit. Remove it, or {_LEAVE_OUT}")
    return _one_hot(text, training)


def _is_index(numbers: pd.Series) -> bool:
    """Row numbers tell a model nothing, or give the labels away if the rows are sorted."""
    return numbers.name == "#1" or counts_up(np.sort(numbers))


def _standardized(numbers: pd.Series, training: NDArray[np.bool_]) -> Features:
    if np.isinf(numbers).any():
        raise ValueError(f"{first_of(numbers, np.isinf(numbers))} is not finite.")
    known = numbers[training].dropna()
    if known.empty:
        return {}
    filled = numbers.fillna(known.median()).to_numpy()
    spread = filled[training].std() if known.min() < known.max() else np.inf
    features: Features = {str(numbers.name): (filled - filled[training].mean()) / spread}
    if len(known) < training.sum():
        features[f"{numbers.name} is missing"] = numbers.isna().to_numpy()
    return features


def _one_hot(text: pd.Series, training: NDArray[np.bool_]) -> Features:
    codes, categories = text.factorize(sort=True)
    seen, filled = np.unique(codes[training]), (text[training] != "").sum()
    if len(seen) > min(MAX_CATEGORIES, max(filled / 2, _MOST_MIXED_CATEGORIES)):
        raise ValueError(
            f"column {text.name!r} has {len(seen):,} different texts, such as {categories[-1]!r}: "
            f"too many for categories. Turn it into plain numbers or fewer groups, or {_LEAVE_OUT}"
        )
    refuse_double_spellings(list(categories), f"category of column {text.name!r}")
    names = (f"= {category}" if category else "is missing" for category in categories[seen])
    return {f"{text.name} {name}": codes == code for name, code in zip(names, seen, strict=True)}
