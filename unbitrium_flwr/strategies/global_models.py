"""The model that users get, the one that clients get, and the last good one.

The first two differ while a model that may have blown up is withheld, and under
`DriftController.auto()`, where users get an average and clients a point ahead.
"""

import math
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from unbitrium_flwr.control.acceleration import Pace
from unbitrium_flwr.control.verdict import Fate, Verdict
from unbitrium_flwr.metrics import npy
from unbitrium_flwr.metrics.kernel import dot, finite_update
from unbitrium_flwr.metrics.workers import map_blocks
from unbitrium_flwr.strategies.screening import Model, SentModel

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
        groups = (
            (new.ravel(), start.arrays[name].ravel(), velocity)
            for name, velocity in self._velocity.items()
            if (new := _float_array(result, name, like=start)) is not None
        )
        both, *squares = map(sum, zip((0, 0, 0), *map_blocks(_products, groups), strict=True))
        scale = math.prod(map(math.sqrt, squares))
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
        groups, averages, aheads = [], {}, {}
        for name, data in result.items():
            new, shown = (_float_array(model, name, like=start) for model in (result, before))
            if new is None or shown is None or data == start.tensors[name] == before[name]:
                continue
            self._ahead[name] = data
            if pace.averaging:
                averages[name] = npy.Draft(new.dtype, new.shape)
            if name in trained:
                if name not in velocities:
                    velocities[name] = np.zeros(new.size, np.promote_types(new.dtype, np.float32))
                self._velocity[name] = velocities[name]
                if pace.momentum:
                    aheads[name] = npy.Draft(new.dtype, new.shape)
            flat = new.ravel(), start.arrays[name].ravel(), shown.ravel()
            groups.append((*flat, self._velocity.get(name), averages.get(name), aheads.get(name)))
        map_blocks(partial(_advance, smoothing * pace.averaging, last.momentum, pace), groups)
        self._ahead |= {name: draft.finish() for name, draft in aheads.items()}
        self.shown = result | {name: draft.finish() for name, draft in averages.items()}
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


def _float_array(model: Model, name: str, like: SentModel) -> np.ndarray | None:
    """Return a model's array, if it and the one that was sent are floats of one shape."""
    old = like.arrays.get(name)
    if old is None or old.dtype.kind != "f" or name not in model:
        return None
    new = npy.view(model[name])
    return new if (new.shape, new.dtype.kind) == (old.shape, "f") else None


def _products(new: np.ndarray, old: np.ndarray, velocity: np.ndarray) -> tuple[float, ...]:
    update = finite_update(new, old)
    return dot(update, velocity), dot(update, update), dot(velocity, velocity)


def _advance(
    keep: float,
    last_momentum: float,
    pace: Pace,
    new: np.ndarray,
    old: np.ndarray,
    shown: np.ndarray,
    velocity: np.ndarray | None,
    average: np.ndarray | None,
    ahead: np.ndarray | None,
) -> None:
    """Fill in a block of the last three arrays, from the result, the model sent and that shown."""
    if average is not None:
        gain = finite_update(new, shown)
        np.subtract(new, np.multiply(gain, pace.averaging, gain), average)
    if velocity is not None:
        update = finite_update(new, old)
        velocity *= keep + (1 - keep) * last_momentum
        velocity += np.multiply(update, 1 - keep, update)
        if ahead is not None:
            np.add(new, np.multiply(velocity, pace.momentum, update), ahead)
