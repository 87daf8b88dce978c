"""Mixtures of the specification, and measures worked out without the package."""

import numpy as np

from unbitrium_flwr.partitioning import MoDMSampler

BALANCED = np.arange(60_000) % 10
BIMODAL = [[10, 10] + [0.1] * 8, [0.1, 0.1, 10, 10, 10] + [0.1] * 5]
EXAMPLE_WEIGHTS = [0.3, 0.4, 0.3]
EXAMPLE = [[1.0] * 10, [0.1, 0.1, 10, 10] + [0.1] * 6, [10, 10] + [0.1] * 8]


def example(num_clients=100, seed=42, cls=MoDMSampler, **options):
    return cls(3, EXAMPLE_WEIGHTS, EXAMPLE, num_clients, seed, **options)


def dirichlet(alpha, num_clients, seed=0, cls=MoDMSampler, **options):
    return cls(1, [1], [alpha], num_clients, seed, **options)


def histograms(parts, labels, num_classes=10):
    return np.array([np.bincount(labels[rows], minlength=num_classes) for rows in parts])


def shares_of(parts, labels, num_classes=10):
    counts = histograms(parts, labels, num_classes)
    return counts / counts.sum(axis=1, keepdims=True)


def sizes_of(parts):
    return np.array([len(rows) for rows in parts])


def disjoint(parts):
    rows = np.concatenate(parts)
    return len(np.unique(rows)) == len(rows)


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def draw_counts(weights, alphas, sizes, clients, seed):
    """Return label counts from the model, and each client's component."""
    rng = np.random.default_rng(seed)
    components = rng.choice(len(weights), clients, p=weights)
    sizes = np.broadcast_to(sizes, len(weights))
    counts = [rng.multinomial(sizes[m], rng.dirichlet(alphas[m])) for m in components]
    return np.array(counts), components
