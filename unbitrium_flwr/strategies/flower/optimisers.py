"""Take the step of Flower's FedAvgM, FedAdam, FedYogi or FedAdagrad in one pass over the mean.

Flower makes about ten copies of the model for it. The state stays in Flower's attributes and forms,
so that either code can take the next step.
"""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from flwr.common import Parameters

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.metrics.kernel import finite_update
from unbitrium_flwr.metrics.workers import map_blocks
from unbitrium_flwr.strategies.flower import records
from unbitrium_flwr.strategies.flower.classes import Inner
from unbitrium_flwr.strategies.screening import Model

type _Arrays = dict[str, np.ndarray]


def own_step(
    inner: Inner, start: Model, average: Model, statistics: Collection[str]
) -> Callable[[int], Model] | None:
    """Return a call that takes a round's step, if it gives what Flower's code would.

    Statistics get their average, and what no client returned stays.
    """
    if (kind := _kind(inner)) is None:
        return None
    current = _current(inner, kind, start)
    means = {name: npy.view(data) for name, data in average.items() if name not in statistics}
    fits = current.keys() == start.keys() >= means.keys() and all(
        mean.dtype.char in "fd" and mean.shape == current[name].shape
        for name, mean in means.items()
    )
    return partial(_step, inner, kind, current, means, start | average) if fits else None


def _step(
    inner: Inner, kind: str, current: _Arrays, means: _Arrays, model: Model, server_round: int
) -> Model:
    strategy = inner.strategy
    if kind != "FedAvgM":
        state = [_state(inner, name, current, means) for name in ("m_t", "v_t")]
        run = partial(_adaptive, strategy, kind, server_round)
    else:
        if inner.fit_api and server_round == 1:
            strategy.momentum_vector = None
        moves = strategy.server_momentum > 0
        state = [_state(inner, "momentum_vector", current, means)] if moves else []
        run = partial(_with_momentum, strategy)
    drafts = {name: npy.Draft(mean.dtype, mean.shape) for name, mean in means.items()}
    map_blocks(
        run,
        (
            (mean.ravel(), current[name].ravel(), drafts[name], *(s[name].ravel() for s in state))
            for name, mean in means.items()
        ),
    )
    model |= {name: draft.finish() for name, draft in drafts.items()}
    _set_current(inner, kind, model)
    return model


def _with_momentum(
    strategy: Any, mean: np.ndarray, old: np.ndarray, new: np.ndarray, *state: np.ndarray
) -> None:
    step = update = finite_update(mean, old)
    for gradient in state:  # Flower holds the momentum with the opposite sign.
        gradient *= strategy.server_momentum
        gradient -= update
        step = gradient
    rate = -strategy.server_learning_rate if state else strategy.server_learning_rate
    np.add(old, np.multiply(step, rate, update), new)


def _adaptive(
    strategy: Any,
    kind: str,
    server_round: int,
    mean: np.ndarray,
    old: np.ndarray,
    new: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
) -> None:
    """Update a block of both moments, and fill in that of the new model (Reddi et al., 2021)."""
    rate, beta_1, beta_2 = strategy.eta, strategy.beta_1, strategy.beta_2
    update = finite_update(mean, old)
    square = np.square(update)
    first *= beta_1
    first += np.multiply(update, 1 - beta_1, update)
    if kind == "FedAdam":
        rate *= math.sqrt(1 - beta_2 ** (server_round + 1)) / (1 - beta_1 ** (server_round + 1))
        second *= beta_2
        square *= 1 - beta_2
    elif kind == "FedYogi":
        square *= np.sign(np.subtract(second, square, update), update)
        square *= beta_2 - 1
    second += square
    np.sqrt(second, square)
    square += strategy.tau
    np.divide(np.multiply(first, rate, update), square, update)
    np.add(old, update, new)


def _kind(inner: Inner) -> str | None:
    """Name the optimiser, if the strategy is one and no user's code has a part in its step."""
    if len(inner.chain) > 1 or not (inner.optimises and inner.flowers_own):
        return None
    kinds = [kind for kind in ("FedAvgM", "FedAdam", "FedYogi", "FedAdagrad") if inner.has(kind)]
    return kinds[0] if len(kinds) == 1 and inner.is_flowers("_compute_deltat_and_mt") else None


def _current(inner: Inner, kind: str, start: Model) -> _Arrays:
    """Return the model that the optimiser moves, which need not be the one that was sent."""
    strategy = inner.strategy
    if not inner.fit_api:
        held = strategy.current_arrays or {}
        return {n: records.view_array(a) for n, a in held.items()} if kind == "FedAvgM" else held
    if kind == "FedAvgM":
        arrays = list(map(npy.view, getattr(strategy.initial_parameters, "tensors", ())))
    else:
        arrays = strategy.current_weights
    return dict(zip(start, arrays, strict=True)) if len(arrays) == len(start) else {}


def _set_current(inner: Inner, kind: str, model: Model) -> None:
    strategy = inner.strategy
    if kind != "FedAvgM":
        if inner.fit_api:
            strategy.current_weights = list(map(npy.view, model.values()))
    elif inner.fit_api:
        strategy.initial_parameters = Parameters(list(model.values()), records.NUMPY_STYPE)
    else:
        strategy.current_arrays = records.to_record(model)


def _state(inner: Inner, attribute: str, current: _Arrays, means: _Arrays) -> _Arrays:
    """Return a moment's arrays by name, after making sure that they can be changed in place."""
    held = getattr(inner.strategy, attribute) or []
    state = dict(held if isinstance(held, dict) else zip(current, held, strict=False))
    for name, array in current.items():
        dtype = np.promote_types(means.get(name, array).dtype, np.float32)
        old = state[name] if name in state else np.zeros(array.shape, dtype)
        if (old.shape, old.dtype) != (array.shape, dtype) or not old.flags.carray:
            old = np.array(np.broadcast_to(old, array.shape), dtype, order="C")
        state[name] = old
    by_name = not inner.fit_api and attribute != "momentum_vector"
    setattr(inner.strategy, attribute, state if by_name else list(state.values()))
    return state
