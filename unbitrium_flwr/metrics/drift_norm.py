"""The distance of one client's model from the global model."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from unbitrium_flwr.metrics import norms
from unbitrium_flwr.metrics.parameters import NamedArrays, named_arrays
from unbitrium_flwr.metrics.selection import Patterns, Selection
from unbitrium_flwr.metrics.workers import map_with_scratch, worker_count

_BLOCK = 128 * norms.STRIP

_Piece = tuple[str, np.ndarray, np.ndarray]  # a name, the client's values, the global values


class ClientDriftNorm:
    """The L2 distance between a client's trained parameters and the global model's.

    Integer arrays, normalisation statistics and a module's buffers are left out. Weights
    that share memory count once.

    Parameters
    ----------
    normalize : bool
        Divide by the norm of the global model, giving relative drift.
    include : str or iterable of str
        Names or glob patterns that count, whatever the defaults and `exclude` say.
    exclude : str or iterable of str
        Names or glob patterns to leave out. The arrays of a list are named "0", "1", ...

    Examples
    --------
    >>> global_model = {"w": np.array([6.0, 8.0]), "bn.running_mean": np.zeros(2)}
    >>> client_model = {"w": np.array([9.0, 12.0]), "bn.running_mean": np.ones(2)}
    >>> ClientDriftNorm().compute(client_model, global_model)
    5.0
    >>> ClientDriftNorm(normalize=True).compute(client_model, global_model)
    0.5
    """

    def __init__(
        self, normalize: bool = False, *, include: Patterns = (), exclude: Patterns = ()
    ) -> None:
        self.normalize = normalize
        self._selection = Selection(include, exclude)

    def compute(self, client_params: Any, global_params: Any) -> float:
        """Return the client's drift.

        Parameters
        ----------
        client_params, global_params
            Each a torch module, a state dict (any device or precision), an ArrayRecord,
            Flower Parameters, or a mapping or list of arrays. They are paired by name.

        Returns
        -------
        float
            Absolute or relative drift. Relative drift from a zero global model is
            undefined, so the absolute drift is returned in its place.

        Raises
        ------
        ValueError
            If a name or shape differs between the two, or a value is NaN or overflowed.
            The message names the key.
        """
        client, base = named_arrays(client_params), named_arrays(global_params)
        names = self._paired_names(client, base)
        pairs = [(name, client.arrays[name], base.arrays[name]) for name in names]
        workers = worker_count(sum(array.nbytes for _, _, array in pairs) // 2, 8 * _BLOCK)
        with np.errstate(all="ignore"):
            found = map_with_scratch(self._measure, _jobs(pairs), 8 * _BLOCK, workers)
            drift, size = (math.hypot(*lengths) for lengths in zip((0, 0), *found, strict=True))
        return drift / size if size else drift

    def _paired_names(self, client: NamedArrays, base: NamedArrays) -> list[str]:
        # Whole numbers on one side only are still weights, as in np.zeros(3, int).
        either = client.arrays | {
            name: array
            for name, array in base.arrays.items()
            if array.dtype.kind in "fc" or name not in client.arrays
        }
        names = self._selection.choose(either, client.buffers | base.buffers)
        if not names:
            raise ValueError("The models have no trained floating-point arrays; see include=")
        for name in names:
            for side, model in (("client", client), ("global", base)):
                if name not in model.arrays:
                    raise ValueError(f"{name!r} is missing from the {side} model")
            ours, theirs = client.arrays[name], base.arrays[name]
            if ours.shape != theirs.shape or norms.real_size(ours) != norms.real_size(theirs):
                raise ValueError(
                    f"{name!r} is {ours.dtype} of shape {ours.shape} in the client model, "
                    f"but {theirs.dtype} of shape {theirs.shape} in the global model"
                )
        return _untied(_untied(names, client, base), base, client)

    def _measure(self, job: list[_Piece], scratch: np.ndarray) -> tuple[float, float]:
        """Return the norms of the difference and, if it is needed, of the global values."""
        drift = size = 0.0
        single, double = scratch.view(np.float32), scratch.view(np.float64)
        for name, client, base in job:
            work = single if client.dtype.char in "ef" and base.dtype.char in "ef" else double
            base = base.astype(work.dtype, copy=False)
            moved = _quick_norm(np.subtract(client, base, work[: len(base)]))
            length = _quick_norm(base) if self.normalize else 0.0
            if not math.isfinite(moved + length):
                if norms.is_broken(client, base) or np.isnan(base).any():
                    raise ValueError(f"{name!r} holds NaN or infinite values, so it has no drift")
                moved = norms.scaled_norm(norms.difference(client, base))
                length = norms.scaled_norm(base[np.isfinite(base)].astype(np.float64))
            drift, size = math.hypot(drift, moved), math.hypot(size, length)
        return drift, size if self.normalize else 0.0


def _quick_norm(values: np.ndarray) -> float:
    """Return the norm, or NaN if the squares leave the range of their type."""
    if len(values) <= norms.ONE_CALL:
        squares = float(values.dot(values))
    else:
        squares = float(norms.row_squares(values[None])[0])
    return math.nan if squares < norms.TINY and values.any() else math.sqrt(squares)


def _jobs(pairs: list[_Piece]) -> Iterator[list[_Piece]]:
    """Cut the arrays into pieces that stay in cache, and deal them out in lots of equal work."""
    job: list[_Piece] = []
    work = 0
    for name, client, base in pairs:
        if not base.flags.c_contiguous and client.strides == base.strides:
            axes = np.argsort(base.strides)[::-1]  # memory order: transposed or channels-last
            client, base = client.transpose(axes), base.transpose(axes)
        size, start = norms.real_size(base), 0
        while start < size:
            stop = min(start + _BLOCK, size)
            if stop - start > norms.ONE_CALL:
                stop -= stop % norms.ONE_CALL
            ours, theirs = norms.real_span(client, start, stop), norms.real_span(base, start, stop)
            job.append((name, ours, theirs))
            work, start = work + stop - start, stop
            if work >= 8 * _BLOCK:
                yield job
                job, work = [], 0
    yield job


def _untied(names: list[str], model: NamedArrays, other: NamedArrays) -> list[str]:
    """Drop each name that shares memory with an earlier one, and equals it in `other` too."""
    first_at: dict[Hashable, str] = {}
    return [
        name
        for name in names
        if (first := first_at.setdefault(model.storage[name], name)) == name
        or not np.array_equal(other.arrays[first], other.arrays[name])
    ]
