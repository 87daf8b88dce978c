"""Decide which arrays of a model are trained parameters, and so count towards drift."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import groupby

import numpy as np

Patterns = str | Iterable[str]

MEAN, VARIANCE, COUNTER = "mean", "variance", "counter"
# Counters are named too: Flower's own strategies turn them into floats.
_STATISTIC = re.compile(
    r"(?:(?P<mean>running_mean|moving_mean)|(?P<variance>running_var|moving_variance)"
    r"|(?P<counter>num_batches_tracked))(?:_\d+)?(?::\d+)?$"
)


class Selection:
    """The default choice of arrays, changed by the user's names or glob patterns."""

    def __init__(self, include: Patterns = (), exclude: Patterns = ()) -> None:
        self.include = _as_patterns("include", include)
        self.exclude = _as_patterns("exclude", exclude)

    def choose(self, model: Mapping[str, np.ndarray], buffers: Collection[str] = ()) -> list[str]:
        """Return the names that count, in the model's order.

        `buffers` are names known not to be trained. `include` wins over everything else.
        """
        included: Collection[str] = ()
        left_out = statistics(model)
        if self.include or self.exclude:
            buffers = {*buffers, *_matches("exclude", self.exclude, model)}
            included = _matches("include", self.include, model)
        if not (left_out or buffers):
            return list(model)
        return [n for n in model if n in included or not (n in left_out or n in buffers)]


def statistics(model: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Return the arrays that no gradient moves, each as MEAN, VARIANCE or COUNTER."""
    named, positions = _by_name(tuple(model))
    found = dict(named)
    if len(positions) > 2:
        in_order = [model[name] for name in positions]
        found = {positions[i]: kind for i, kind in _unnamed_statistics(in_order)}
    for name, array in model.items():
        if array.dtype.kind not in "fc":
            found[name] = COUNTER
    return found


@lru_cache(maxsize=32)
def _by_name(names: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    """Return the statistics that their names give away, or else a list's names in order."""
    if all(name.isdecimal() for name in names):
        return {}, sorted(names, key=int)
    matches = {name: _STATISTIC.search(name) for name in names}
    return {name: str(match.lastgroup) for name, match in matches.items() if match}, []


def _as_patterns(option: str, value: Patterns) -> tuple[str, ...]:
    single = isinstance(value, str) or not isinstance(value, Iterable)
    patterns: tuple = (value,) if single else tuple(value)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"{option}= takes names or glob patterns as strings, got {value!r}")
    return patterns


def _matches(option: str, patterns: Sequence[str], names: Collection[str]) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        hits = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not hits:
            raise ValueError(
                f"{option}={pattern!r} matches no array; the names begin {list(names)[:5]}"
            )
        found.update(hits)
    return found


def _unnamed_statistics(arrays: Sequence[np.ndarray]) -> list[tuple[int, str]]:
    """Find BatchNorm's statistics in a list, from the order in which frameworks store them."""
    torch_style: list[tuple[int, str]] = []
    keras_style: list[tuple[int, str]] = []
    end = 0
    for (shape, kind), group in groupby(arrays, lambda array: (array.shape, array.dtype.kind)):
        run = list(group)
        end += len(run)
        if len(shape) != 1 or kind != "f" or len(run) < 2:
            continue
        after = arrays[end] if end < len(arrays) else None
        # torch: [weight, bias,] running_mean, running_var, then a scalar counter.
        if after is not None and after.shape == ():
            if after.dtype.kind == "i" or (len(run) >= 4 and (run[-1] > 0).all()):
                torch_style += [(end - 2, MEAN), (end - 1, VARIANCE), (end, COUNTER)]
        # Keras: [bias,] gamma, beta, moving_mean, moving_variance. A stack of LayerNorms
        # ends in a bias, and one of RMSNorms is positive throughout.
        elif len(run) in (4, 5) and (run[-1] > 0).all() and not (np.array(run[-3:-1]) > 0).all():
            keras_style += [(end - 2, MEAN), (end - 1, VARIANCE)]
    return torch_style or keras_style
