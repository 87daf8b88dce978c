"""Compare MoDM.fit with the method of Scott and Cahill (ICML 2024), on the same clients.

    python benchmarks/fitting.py

Their code is in the pfl-research repository but not in the `pfl` package, so the peer here is
their method written in NumPy: moments of random groups of clients, then generalised EM with
Minka's fixed point. It updates all clients at once, where theirs simulates each in turn, so its
times are a floor for the original's. It is told the number of components.
"""

import logging
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import digamma, gammaln, softmax

from unbitrium_flwr.partitioning import MoDMSampler

CLIENTS = 1000
SEEDS = range(5)
UNEVEN = [1.1, 0.1, 0.7, 0.9, 1, 0.2, 0.5, 1, 0.8, 1.5]
# Weights, alphas and samples a client.
MIXTURES = {
    "Specification's example": (
        [0.3, 0.4, 0.3],
        [[1] * 10, [0.1, 0.1, 10, 10] + [0.1] * 6, [10, 10] + [0.1] * 8],
        100,
    ),
    "Weights .1/.9": ([0.1, 0.9], [[0.1] * 10, [0.3] * 10], 20),
    "Weights .05/.15/.8": ([0.05, 0.15, 0.8], [[0.1] * 10, [0.3] * 10, UNEVEN], 20),
}
# Clients, classes and components.
SHAPES = [(100, 10, 2), (100_000, 10, 5), (3_500, 62, 8), (10_000, 1_000, 4)]


def draw_clients(weights, alphas, samples, clients, seed) -> np.ndarray:
    """Draw label counts from the model, without the package."""
    rng = np.random.default_rng(seed)
    components = rng.choice(len(weights), clients, p=weights)
    return np.array([rng.multinomial(samples, rng.dirichlet(alphas[m])) for m in components])


def peer_fit(counts: np.ndarray, components: int, rounds: int) -> np.ndarray:
    """Return the alphas after some rounds of the peer's method."""
    sizes = counts.sum(axis=1)
    shares = counts / sizes[:, None]
    group = np.random.default_rng(0).integers(components, size=len(counts))
    alphas = np.empty((components, counts.shape[1]))
    for number in range(components):
        first, second = (np.mean(shares[group == number] ** power, axis=0) for power in (1, 2))
        top = first.argmax()
        alphas[number] = first * (first[top] - second[top]) / (second[top] - first[top] ** 2)
    weights = np.full(components, 1 / components)
    for _ in range(rounds):
        total, cells = alphas.sum(axis=1), counts[:, None] + alphas
        likelihood = (gammaln(cells) - gammaln(alphas)).sum(axis=2)
        likelihood += gammaln(total) - gammaln(sizes[:, None] + total)
        membership = softmax(likelihood + np.log(weights), axis=1)
        up = np.einsum("km,kmc->mc", membership, digamma(cells) - digamma(alphas))
        down = (membership * (digamma(sizes[:, None] + total) - digamma(total))).sum(axis=0)
        alphas, weights = np.maximum(alphas * up / down[:, None], 1e-9), membership.mean(axis=0)
    return alphas


def our_fit(counts: np.ndarray, components: int | None) -> np.ndarray:
    """Return the alphas that MoDM.fit finds."""
    return MoDMSampler.fit(counts, components).component_alphas


def relative_error(found: np.ndarray, true: np.ndarray) -> float:
    """Return the relative L2 error of all alphas, with components paired as well as can be."""
    squares = np.square(found[:, None] - true).sum(axis=2)
    return float(np.sqrt(squares[linear_sum_assignment(squares)].sum()) / np.linalg.norm(true))


def measure(fit: Callable, tables: list[np.ndarray], true: np.ndarray) -> str:
    """Return the median error and time as a cell, or the component counts if they are wrong."""
    found, times = [], []
    for counts in tables:
        start = time.perf_counter()
        found.append(fit(counts))
        times.append(time.perf_counter() - start)
    if any(len(alphas) != len(true) for alphas in found):
        result = "chose " + "/".join(map(str, sorted({len(alphas) for alphas in found})))
    else:
        result = f"{np.median([relative_error(alphas, true) for alphas in found]):.3f}"
    return f"{result} in {np.median(times):.2f} s"


def main() -> None:
    """Print both tables."""
    logging.disable(logging.WARNING)
    our_fit(draw_clients([1], [[1, 1]], 10, 10, 0), 1)  # imports
    print("| Mixture | Peer, 50 rounds | Peer, 500 rounds | MoDM.fit, told M | MoDM.fit |")
    print("|---|---|---|---|---|")
    for name, (weights, alphas, samples) in MIXTURES.items():
        tables = [draw_clients(weights, alphas, samples, CLIENTS, seed) for seed in SEEDS]
        fits = [partial(peer_fit, components=len(weights), rounds=n) for n in (50, 500)]
        fits += [partial(our_fit, components=told) for told in (len(weights), None)]
        print(f"| {name} | {' | '.join(measure(fit, tables, np.array(alphas)) for fit in fits)} |")
    print("\n| Clients | Classes | Components | MoDM.fit |\n|---:|---:|---:|---|")
    for clients, classes, components in SHAPES:
        alphas = np.random.default_rng(0).gamma(1, 20 / classes, (components, classes))
        counts = draw_clients(np.full(components, 1 / components), alphas, 200, clients, 0)
        cell = measure(partial(our_fit, components=None), [counts], alphas)
        print(f"| {clients:,} | {classes:,} | {components} | {cell} |")


if __name__ == "__main__":
    main()
