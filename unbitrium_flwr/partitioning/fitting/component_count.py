"""Find the best mixture of each size, and choose among the sizes."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.fitting.likelihood import (
    LOG_ALPHA_LIMIT,
    Estimate,
    Floats,
    Likelihood,
    curvature,
)

MOST_COMPONENTS = 40
_SEARCH_CLIENTS = 4000
_PATIENCE = 2
_TRIAL_STEPS = 12
_FULL_STEPS = 300

Start = tuple[Floats, Floats]


def search(data: Likelihood, num_components: int | None) -> tuple[Estimate, dict[int, float]]:
    """Return the best mixture, and the BIC of each number of components that was tried."""
    rng = np.random.default_rng(0)
    sample = data
    if len(data.counts) > _SEARCH_CLIENTS:
        sample = Likelihood(rng.choice(data.counts, _SEARCH_CLIENTS, replace=False))
    shares = data.counts / data.counts.sum(axis=1, keepdims=True)
    guess = _moment_guess(shares, shares.mean(axis=0))
    pooled = data.climb(np.ones(1), guess[None], guess, _FULL_STEPS)
    centre = pooled.log_alphas[0]
    found = {1: sample.climb(pooled.weights, pooled.log_alphas, centre, _FULL_STEPS)}
    scores = {1: _bic(pooled)}
    for size in range(2, (num_components or min(MOST_COMPONENTS, len(data.counts))) + 1):
        starts = _starts(sample.counts, found[size - 1], rng)
        trials = [sample.climb(*start, centre, _TRIAL_STEPS) for start in starts]
        best = max(trials, key=_evidence)
        best = found[size] = sample.climb(best.weights, best.log_alphas, centre, _FULL_STEPS)
        scores[size] = _bic(data.estimate(best.weights, best.log_alphas, centre))
        if not num_components and size - best_size(scores) >= _PATIENCE:
            break
    best = found[num_components or best_size(scores)]
    return data.climb(best.weights, best.log_alphas, centre, _FULL_STEPS), scores


def best_size(scores: dict[int, float]) -> int:
    """Return the number of components with the lowest BIC."""
    return min(scores, key=scores.__getitem__)


def _evidence(found: Estimate) -> float:
    """Approximate the log of the posterior mass around a peak, by Laplace's method.

    The highest peak often halves a large component along its noise, and is narrow.
    """
    return found.log_posterior - np.log(curvature(found)).sum() / 2


def _bic(found: Estimate) -> float:
    parameters = found.log_alphas.size + len(found.weights) - 1
    clients = len(found.client_likelihood)
    return float(parameters * np.log(clients) - 2 * found.client_likelihood.sum())


def _starts(
    counts: NDArray[np.int64], smaller: Estimate, rng: np.random.Generator
) -> Iterator[Start]:
    """Propose mixtures with one component more than `smaller`."""
    shares = counts / counts.sum(axis=1, keepdims=True)
    overall = shares.mean(axis=0)
    size = len(smaller.weights) + 1

    def from_clusters(cluster: NDArray[np.intp]) -> Start:
        members = np.bincount(cluster, minlength=size) + 1
        guesses = [_moment_guess(shares[cluster == number], overall) for number in range(size)]
        return members / members.sum(), np.array(guesses)

    # In square roots, Euclidean distance is Hellinger distance, which suits shares.
    points = np.sqrt(shares)
    yield from_clusters(_k_means(points, size, rng)[0])

    # Halve the component that gains most from being halved.
    cluster = smaller.membership.argmax(axis=0)
    groups = [np.flatnonzero(cluster == number) for number in np.unique(cluster)]
    halves = [_k_means(points[group], 2, rng) for group in groups]
    widest = int(np.argmax([gain for _, gain in halves]))
    cluster[groups[widest][halves[widest][0] == 1]] = size - 1
    yield from_clusters(cluster)

    # Components may share their mean and differ only in concentration, which k-means cannot see.
    for parent in sorted(
        {smaller.weights.argmax(), np.exp(smaller.log_alphas).sum(axis=1).argmin()}
    ):
        weights = np.append(smaller.weights, smaller.weights[parent] / 3)
        weights[parent] -= weights[-1]
        log_alphas = np.vstack([smaller.log_alphas, smaller.log_alphas[parent] - 0.8])
        log_alphas[parent] += 0.4
        yield weights, log_alphas


def _moment_guess(shares: Floats, overall: Floats) -> Floats:
    """Guess log alphas from the mean and the variance of some clients' shares."""
    mean = (shares.sum(axis=0) + overall) / (len(shares) + 1)
    most = 1 - np.square(mean).sum()
    variance = (np.square(shares - mean).sum() + most / len(mean)) / (len(shares) + 1)
    concentration = np.clip(most / max(variance, 1e-12) - 1, 0.05, 1e4)
    return np.log(np.maximum(concentration * mean, np.exp(-LOG_ALPHA_LIMIT)))


def _k_means(points: Floats, size: int, rng: np.random.Generator) -> tuple[NDArray[np.intp], float]:
    """Cluster unit vectors from a k-means++ start. Also return the scatter that is explained."""
    centres = points[[rng.integers(len(points))]]
    nearest = np.full(len(points), np.inf)
    for _ in range(size - 1):
        nearest = np.minimum(nearest, np.square(points - centres[-1]).sum(axis=1) + 1e-12)
        centres = np.vstack([centres, rng.choice(points, p=nearest / nearest.sum())])
    for _ in range(8):
        cluster = (np.square(centres).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
        belongs = cluster == np.arange(size)[:, None]
        members = belongs.sum(axis=1, keepdims=True)
        centres = belongs @ points / np.maximum(members, 1)
    return cluster, float((members * np.square(centres - points.mean(axis=0))).sum())
