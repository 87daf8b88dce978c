"""Decide which arrays of a model are trained parameters, and so count towards drift."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby

import numpy as np

Patterns = str | Iterable[str]

# Counters are named too: Flower's own strategies turn them into floats.
_STATISTIC = re.compile(
    r"(running_(mean|var)|moving_(mean|variance)|num_batches_tracked)(_\d+)?(:\d+)?$"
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
        left_out = {*buffers, *_matches("exclude", self.exclude, model)}
        if all(name.isdecimal() for name in model):
            names = sorted(model, key=int)
            left_out.update(names[i] for i in _unnamed_statistics([model[n] for n in names]))
        included = _matches("include", self.include, model)
        return [
            name
            for name, array in model.items()
            if name in included
            or not (name in left_out or array.dtype.kind not in "fc" or _STATISTIC.search(name))
        ]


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


def _unnamed_statistics(arrays: Sequence[np.ndarray]) -> list[int]:
    """Find BatchNorm's statistics in a list, from the order in which frameworks store them."""
    torch_style: list[int] = []
    keras_style: list[int] = []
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
                torch_style += [end - 2, end - 1, end]
        # Keras: [bias,] gamma, beta, moving_mean, moving_variance. A stack of LayerNorms
        # ends in a bias, and one of RMSNorms is positive throughout.
        elif len(run) in (4, 5) and (run[-1] > 0).all() and not (np.array(run[-3:-1]) > 0).all():
            keras_style += [end - 2, end - 1]
    return torch_style or keras_style
