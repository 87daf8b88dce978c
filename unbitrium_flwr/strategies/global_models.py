"""The model that users get, the one that clients get, and the last good one.

The first two differ while a model that may have blown up is withheld, and under
`DriftController.auto()`, where users get an average and clients a point ahead.
"""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from unbitrium_flwr.control.acceleration import Pace
from unbitrium_flwr.control.verdict import Fate, Verdict
from unbitrium_flwr.metrics import npy
from unbitrium_flwr.strategies.screening import Model, SentModel

_BLOCK = 2**15  # values; a block of each model stays in cache
_PARTS = ("@shown/", "@ahead/", "@velocity/")


class GlobalModels:
    """Carries out the verdicts on the global model."""

    def __init__(self) -> None:
        self.shown: Model = {}
        self.held: Model | None = None
        self._ahead: Model = {}  # the arrays that clients get in place of those shown
        self._velocity: dict[str, np.ndarray] = {}

    def to_send(self, given: Model) -> Model:
        """Return the model for the clients. Where the caller has changed an array, that stands."""
        for name in {*self._ahead, *self._velocity}:
            if given.get(name) != self.shown.get(name):
                self._ahead.pop(name, None)
                self._velocity.pop(name, None)
        self.shown = given
        return given | self._ahead

    def settle(self, verdict: Verdict, result: Model | None, holding: bool) -> Model | None:
        """Return the model that users get after a round, or None if they keep theirs."""
        good = self.held if verdict.finding.holds_older and self.held else self.shown
        if verdict.fate is Fate.DISCARDED:
            return None
        self.held = good if holding and verdict.fate is not Fate.STOPPED else None
        if verdict.fate is Fate.KEPT:
            if result is not None:
                self.shown, self._ahead, self._velocity = result, {}, {}
            return result
        ahead = result or self.shown | self._ahead
        self._ahead, self._velocity = dict(ahead) if verdict.fate is Fate.WITHHELD else {}, {}
        unchanged = verdict.fate is Fate.UNDONE and good is self.shown
        self.shown = good
        return None if unchanged else good

    def agreement(self, start: SentModel, result: Model) -> float | None:
        """Return the cosine between the round's update and the velocity, if there is one."""
        both = update_square = velocity_square = 0.0
        with np.errstate(all="ignore"):
            for name, velocity in self._velocity.items():
                if not _is_alike(start, result, name):
                    continue
                old, new = start.arrays[name].ravel(), npy.view(result[name]).ravel()
                for span in _blocks(len(old)):
                    past = velocity[span]
                    update = np.subtract(new[span], old[span], dtype=past.dtype)
                    # einsum, unlike BLAS, rounds alike on any number of threads.
                    both += float(np.einsum("i,i", update, past))
                    update_square += float(np.einsum("i,i", update, update))
                    velocity_square += float(np.einsum("i,i", past, past))
        scale = math.sqrt(update_square) * math.sqrt(velocity_square)
        return both / scale if 0 < scale < math.inf else None

    def accelerate(
        self,
        verdict: Verdict,
        start: SentModel,
        result: Model,
        holding: bool,
        trained: Collection[str],
        paces: tuple[Pace, Pace],
        smoothing: float,
    ) -> Model:
        """Settle a kept round: return the new average, and look ahead for the clients.

        Statistics are averaged like the weights, so that they suit them, but never extrapolated.
        """
        before, velocities, (last, pace) = self.shown, self._velocity, paces
        self.settle(verdict, result, holding)
        self.shown = dict(result)
        keep = smoothing * pace.averaging
        for name, data in result.items():
            if not _is_alike(start, result, name) or data == start.tensors[name] == before[name]:
                continue
            new = npy.view(data)
            if pace.averaging:
                self.shown[name] = _between(new, npy.view(before[name]), pace.averaging)
            self._ahead[name] = data
            if name not in trained:
                continue
            velocity = velocities.pop(name, None)
            if velocity is None:
                velocity = np.zeros(new.size, np.result_type(new, np.float32))
            flat, old = new.ravel(), start.arrays[name].ravel()
            for span in _blocks(new.size):
                update = np.subtract(flat[span], old[span], dtype=velocity.dtype)
                velocity[span] *= keep + (1 - keep) * last.momentum
                velocity[span] += np.multiply(update, 1 - keep, out=update)
            self._velocity[name] = velocity
            if pace.momentum:
                self._ahead[name] = _plus(new, velocity, pace.momentum)
        return self.shown

    def to_arrays(self) -> Model | None:
        """Return all that a later process needs: the held model, and other parts under prefixes."""
        shown = {name: self.shown[name] for name in self._ahead if name in self.shown}
        velocity = {name: npy.encode(values) for name, values in self._velocity.items()}
        parts = zip(_PARTS, (shown, self._ahead, velocity), strict=True)
        others = {prefix + name: data for prefix, part in parts for name, data in part.items()}
        return (self.held or {}) | others or None

    def load_arrays(self, arrays: Mapping[str, bytes]) -> None:
        """Undo `to_arrays`."""
        self.shown, self._ahead, velocity = (
            {n.removeprefix(prefix): data for n, data in arrays.items() if n.startswith(prefix)}
            for prefix in _PARTS
        )
        self._velocity = {name: npy.view(data).copy() for name, data in velocity.items()}
        self.held = {n: data for n, data in arrays.items() if not n.startswith(_PARTS)} or None


def _is_alike(start: SentModel, result: Model, name: str) -> bool:
    old = start.arrays.get(name)
    if old is None or old.dtype.kind != "f" or name not in result:
        return False
    new = npy.read_header(result[name])
    return (new.shape, new.dtype.kind) == (old.shape, "f")


def _blocks(size: int) -> Iterator[slice]:
    return (slice(first, first + _BLOCK) for first in range(0, size, _BLOCK))


def _between(new: np.ndarray, old: np.ndarray, share: float) -> bytes:
    return _plus(new, old.ravel(), share, relative=True)


def _plus(base: np.ndarray, step: np.ndarray, factor: float, relative: bool = False) -> bytes:
    """Return base + factor * step as `.npy` bytes; with `relative`, the step is `step - base`."""
    header, flat = npy.header_for(base.dtype, base.shape), base.ravel()
    file = npy.blank(header, base.nbytes)
    out = np.frombuffer(file.getbuffer(), base.dtype, offset=len(header))
    work = np.result_type(base, np.float32)
    for span in _blocks(base.size):
        part = np.subtract(step[span], flat[span], dtype=work) if relative else step[span]
        np.add(flat[span], factor * part, out=out[span])
    del out  # with no view of it left, the file gives up its buffer without a copy
    return file.getvalue()
