"""The distance of one client's model from the global model."""

import math
from typing import Any

import numpy as np

from unbitrium_flwr.metrics import kernel, workers
from unbitrium_flwr.metrics.parameters import Arrays, read_model, untied
from unbitrium_flwr.metrics.selection import Patterns, Selection

_Norms = tuple[float, float]  # of the update, and of the global values if they are needed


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
        client, client_tensors, client_buffers = read_model(client_params)
        base, base_tensors, base_buffers = read_model(global_params)
        # Whole numbers on one side only are still weights, as in np.zeros(3, int).
        either = client | base
        for name, array in client.items():
            if array.dtype.kind in "fc":
                either[name] = array
        names = self._selection.choose(either, (*client_buffers, *base_buffers))
        if not names:
            raise ValueError("The models have no trained floating-point arrays; see include=")
        found = self._measure(names, client, base)
        if len(set(found.values())) < len(names):  # as tied weights are bound to give
            names = untied(untied(names, client, client_tensors, base), base, base_tensors, client)
            found = {name: found[name] for name in names}
        drift = size = 0.0
        for name, (moved, length) in found.items():
            if math.isnan(moved + length):
                raise ValueError(f"{name!r} holds NaN or infinite values, so it has no drift")
            drift, size = math.hypot(drift, moved), math.hypot(size, length)
        return drift / (size or 1.0)

    @np.errstate(all="ignore")
    def _measure(self, names: list[str], client: Arrays, base: Arrays) -> dict[str, _Norms]:
        """Do the small real arrays whole, and the others in blocks."""
        found, jobs, values = {}, [], 0
        for name in names:
            try:
                ours, theirs = client[name], base[name]
            except KeyError:
                side = "global" if name in client else "client"
                raise ValueError(f"{name!r} is missing from the {side} model") from None
            is_complex = theirs.dtype.kind == "c"
            if ours.shape != theirs.shape or (ours.dtype.kind == "c") != is_complex:
                raise ValueError(
                    f"{name!r} is {ours.dtype} of shape {ours.shape} in the client model, "
                    f"but {theirs.dtype} of shape {theirs.shape} in the global model"
                )
            if theirs.size <= workers.BLOCK and not is_complex:
                found[name] = kernel.pair_norms(ours.ravel(), theirs.ravel(), self.normalize)
                continue
            if ours.strides == theirs.strides and not ours.flags.c_contiguous:  # as channels-last
                axes = np.argsort(theirs.strides)[::-1].tolist()
                ours, theirs = ours.transpose(axes), theirs.transpose(axes)
            found[name], values = (0.0, 0.0), values + theirs.size
            jobs += [(name, ours, theirs, span) for span in workers.spans(kernel.real_size(ours))]
        if jobs:
            results = workers.map_jobs(self._block_norms, jobs, values)
            for (name, *_), (drift, size) in zip(jobs, results, strict=True):
                found[name] = math.hypot(found[name][0], drift), math.hypot(found[name][1], size)
        return found

    def _block_norms(self, job: tuple[str, np.ndarray, np.ndarray, slice]) -> _Norms:
        _, client, base, span = job
        blocks = kernel.real_span(client, span), kernel.real_span(base, span)
        return kernel.pair_norms(*blocks, self.normalize)
