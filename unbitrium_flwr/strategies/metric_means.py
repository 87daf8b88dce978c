"""Average the clients' metrics, each over the clients that have a finite value for it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def finite_means(reports: Iterable[tuple[float, Mapping[str, Any]]]) -> dict[str, Any]:
    """Return the weighted means of (weight, metrics) pairs. Lists are averaged place by place.

    A metric is left out if it has no finite value, or if its lists differ in length.

    Examples
    --------
    >>> finite_means([(3, {"loss": 1.0, "auc": np.nan}), (1, {"loss": 5.0, "auc": 0.8})])
    {'loss': 2.0, 'auc': 0.8}
    """
    columns = defaultdict(list)
    for weight, metrics in reports:
        for name, value in metrics.items():
            columns[name].append((weight, value))
    means = {}
    for name, column in columns.items():
        weights, values = zip(*column, strict=True)
        if len({len(value) if isinstance(value, list) else None for value in values}) > 1:
            continue
        table = np.array(values, dtype=float).T
        finite = np.isfinite(table)
        counted = finite * np.array(weights, dtype=float)
        if counted.any():
            with np.errstate(invalid="ignore"):  # a place that nobody has is NaN
                total = (np.where(finite, table, 0) * counted).sum(-1)
                means[name] = (total / counted.sum(-1)).tolist()
    return means
