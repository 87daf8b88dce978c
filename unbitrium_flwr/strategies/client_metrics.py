"""Aggregate the clients' own metrics, so that an odd one costs nothing but itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from unbitrium_flwr.strategies.reporting import Reporter
from unbitrium_flwr.strategies.screening.reply import Reply, held_by_most

_LOSS_KEYS = ("train-loss", "train_loss", "loss")
_REAL = (int, float)


def finite_means(reports: Iterable[tuple[float, Mapping[str, Any]]]) -> dict[str, Any]:
    """Average each metric of (weight, metrics) pairs over its finite values; NaN if it has none.

    Examples
    --------
    >>> finite_means([(3, {"loss": 1.0, "auc": math.nan}), (1, {"loss": 5.0, "auc": 0.8})])
    {'loss': 2.0, 'auc': 0.8}
    """
    found: defaultdict[str, list[tuple[float, Any]]] = defaultdict(list)
    for weight, metrics in reports:
        for name, value in metrics.items():
            found[name].append((weight, value))
    return {name: _mean_of_usual_shape(pairs) for name, pairs in found.items()}


def _mean_of_usual_shape(pairs: list[tuple[float, Any]]) -> float | list[float]:
    lengths = [len(value) if type(value) is list else -1 for _, value in pairs]
    if max(lengths) < 0:
        return _mean(pairs)
    usual = max(sorted(set(lengths)), key=lengths.count)
    pairs = [pair for pair, length in zip(pairs, lengths, strict=True) if length == usual]
    if usual < 0:
        return _mean(pairs)
    return [_mean([(weight, values[i]) for weight, values in pairs]) for i in range(usual)]


def _mean(pairs: Sequence[tuple[float, float]]) -> float:
    finite = [pair for pair in pairs if math.isfinite(pair[1])]
    total = sum([weight for weight, _ in finite])
    return sum([value * (weight / total) for weight, value in finite]) if total else math.nan


def number(metrics: Mapping[str, Any], *keys: str) -> float | None:
    """Return the first of the named metrics that there is, if it is a finite number."""
    for key in keys:
        if key in metrics and (value := metrics[key]) is not None:
            return float(value) if isinstance(value, _REAL) and math.isfinite(value) else None
    return None


def mean_loss(replies: Sequence[Reply]) -> float | None:
    """Return the clients' mean training loss, if they report one."""
    losses = [(reply.weight, number(reply.metrics, *_LOSS_KEYS)) for reply in replies]
    mean = _mean([(weight, loss) for weight, loss in losses if loss is not None])
    return mean if math.isfinite(mean) else None


def tolerantly(
    call: Callable[[Sequence[Reply], Collection[str] | None], Any],
    replies: Sequence[Reply],
    reporter: Reporter,
) -> dict[str, Any]:
    """Call a user's function on all replies and, if odd metrics break it, on the usual ones."""
    try:
        return dict(call(replies, None) or {})
    except (KeyError, TypeError, ValueError) as error:
        forms = [
            {(key, isinstance(v, str | bytes), isinstance(v, list)) for key, v in r.metrics.items()}
            for r in replies
        ]
        if all(form == forms[0] for form in forms):
            raise
        text = f"Your metrics function raised {error!r}; clients with unusual metrics are left out."
        reporter.warn("metrics function", text)
    usual = held_by_most(forms) or max(forms, key=len)
    kept = [reply for reply, form in zip(replies, forms, strict=True) if usual <= form]
    try:
        return dict(call(kept, {key for key, _, _ in usual}) or {})
    except KeyError, TypeError, ValueError, ZeroDivisionError:
        return {}
