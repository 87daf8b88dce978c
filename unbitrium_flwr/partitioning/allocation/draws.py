"""The model's random draws: components, label shares, and whole rows from shares."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Assignment = Literal["systematic", "independent", "ordered"]

# A block fits the processor's cache. Seeds depend on it: changing it changes partitions.
_BLOCK_CELLS = 1 << 16


class Stream(IntEnum):
    """Each step has its own random stream, so one option never disturbs another's draws."""

    COMPONENTS = 0
    SHARES = 1
    SIZES = 2
    COUNTS = 3
    ROWS = 4
    HOLDOUT = 5


def generator(seed: int, stream: Stream, part: int = 0) -> np.random.Generator:
    """Return the generator of one step."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), part))
    return np.random.Generator(np.random.SFC64(sequence))


def draw_components(
    weights: NDArray[np.float64], num_clients: int, assignment: Assignment, seed: int
) -> NDArray[np.int64]:
    """Give each client a component."""
    rng = generator(seed, Stream.COMPONENTS)
    if assignment == "independent":
        return rng.choice(len(weights), size=num_clients, p=weights)
    members = round_shares(weights[None], np.array([num_clients]), rng)[0]
    components = np.repeat(np.arange(len(weights), dtype=np.int64), members)
    return components if assignment == "ordered" else rng.permutation(components)


def draw_shares(
    alphas: NDArray[np.float64], components: NDArray[np.int64], seed: int
) -> NDArray[np.float32]:
    """Draw each client's label shares from its component's Dirichlet."""
    shares = np.empty((len(components), alphas.shape[1]), np.float32)
    # All of a client's gamma draws underflow together with chance 1e-308 ** sum(alphas).
    may_underflow = alphas.sum(axis=1) < 0.5

    def draw(block: slice) -> None:
        rng = generator(seed, Stream.SHARES, block.start)
        gammas = _gammas(alphas[components[block]], rng)
        tiny = may_underflow[components[block]]
        if tiny.any():
            gammas[tiny] = _rescaled_gammas(alphas[components[block][tiny]], rng)
        np.divide(gammas, gammas.sum(axis=1, keepdims=True), out=shares[block])

    _in_blocks(draw, shares.shape)
    return shares


def round_shares(
    shares: NDArray[np.number],
    totals: NDArray[np.integer],
    rng: np.random.Generator,
    shuffle: bool = False,
) -> NDArray[np.int32]:
    """Split each total into whole numbers in proportion to a row of `shares`.

    This is systematic sampling: every count is its exact value rounded up or down, and is
    right on average. A zero share gets nothing. `shuffle` visits each row's columns in random
    order; without it, small clients with even shares would hold all odd or all even classes.
    """
    counts = np.empty(shares.shape, np.int32)
    # Short offsets, kept off 0 and 1, so that no rounding error can carry a row over an edge.
    offsets = (rng.integers(1 << 16, size=(len(shares), 1)) + 0.5) / (1 << 16)
    if shuffle:
        first = counts[: _block_rows(shares.shape)]
        orders = rng.permuted(np.arange(first.size).reshape(first.shape), axis=1)

    def split(block: slice) -> None:
        part = shares[block]
        if shuffle:
            part = part.take(orders[: len(part)])
        edges = part.astype(np.float64, order="C")
        np.cumsum(edges, axis=1, out=edges)
        edges *= totals[block, None] / edges[:, -1:]
        edges += offsets[block]
        whole = edges.astype(np.int32)
        whole[:, 1:] = np.diff(whole, axis=1)
        if shuffle:
            counts[block].ravel()[orders[: len(part)]] = whole
        else:
            counts[block] = whole

    _in_blocks(split, shares.shape)
    return counts


def _gammas(alphas: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
    """Draw exactly from Gamma(alpha), faster than NumPy does for alphas below 1.

    A generalised exponential, whose distribution function is (1 - e^-x)^alpha, is proposed
    for all cells at once and accepted with chance ((1 - e^-x) / x)^(1 - alpha): 88% or more on
    average. NumPy draws the rest.
    """
    redo = alphas >= 1
    if redo.mean() > 0.25:
        return rng.standard_gamma(alphas)
    # A zero alpha gives 0 / 0 in the test, which accepts its draw of 0.
    with np.errstate(divide="ignore", invalid="ignore"):
        root = np.log(rng.random(alphas.shape))
        root /= alphas
        np.exp(root, out=root)
        gammas = -np.log1p(-root)
        np.log(np.divide(gammas, root, out=root), out=root)
        root *= 1 - alphas
    cells = np.flatnonzero(redo | (root > rng.standard_exponential(alphas.shape)))
    gammas.put(cells, rng.standard_gamma(alphas.take(cells)))
    return gammas


def _rescaled_gammas(alphas: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
    """Draw Gamma(a) as Gamma(a + 1) * U ** (1 / a) in logs; each row's largest becomes 1."""
    with np.errstate(divide="ignore"):
        logs = np.log(rng.standard_gamma(alphas + 1))
        logs -= rng.standard_exponential(alphas.shape) / alphas
    return np.exp(logs - logs.max(axis=1, keepdims=True))


def _block_rows(shape: tuple[int, ...]) -> int:
    return max(1, _BLOCK_CELLS // shape[1])


def _in_blocks(work: Callable[[slice], None], shape: tuple[int, ...]) -> None:
    """Run `work` over blocks of rows. The result does not depend on the number of threads."""
    step = _block_rows(shape)
    blocks = [slice(start, start + step) for start in range(0, shape[0], step)]
    if len(blocks) < 4:
        for block in blocks:
            work(block)
        return
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(work, blocks))
