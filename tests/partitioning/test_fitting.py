"""Recovering a mixture from label counts."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from tests.partitioning.helpers import BALANCED, EXAMPLE, EXAMPLE_WEIGHTS, draw_counts, sizes_of
from unbitrium_flwr.partitioning import MoDMSampler
from unbitrium_flwr.partitioning.fitting.likelihood import Likelihood

UNEVEN = [1.1, 0.1, 0.7, 0.9, 1, 0.2, 0.5, 1, 0.8, 1.5]


def error(found, true):
    squares = np.square(found[:, None] - np.array(true)).sum(axis=2)
    return np.sqrt(squares[optimize.linear_sum_assignment(squares)].sum()) / np.linalg.norm(true)


@pytest.mark.parametrize(
    ("weights", "alphas", "samples", "told", "target"),
    [
        (EXAMPLE_WEIGHTS, EXAMPLE, 100, None, 0.1),
        ([0.1, 0.9], [[0.1] * 10, [0.3] * 10], 20, 2, 0.43),
        ([0.05, 0.15, 0.8], [[0.1] * 10, [0.3] * 10, UNEVEN], 20, 3, 0.61),
    ],
)
def test_accuracy(weights, alphas, samples, told, target):
    tables = [draw_counts(weights, alphas, samples, 1000, seed)[0] for seed in range(1000, 1007)]
    fits = [MoDMSampler.fit(counts, told) for counts in tables]
    assert {fit.num_components for fit in fits} == {len(weights)}
    errors = [error(fit.component_alphas, alphas) for fit in fits]
    assert np.median(errors) < target
    assert max(errors) < 1


def test_likelihood_and_gradient_against_scipy():
    counts, _ = draw_counts([0.5, 0.5], [[1, 2, 0.3], [4, 1, 1]], [7, 30], 40, 0)
    alphas, weights, data = (
        np.array([[1, 2, 0.5], [3, 1, 2]]),
        np.array([0.3, 0.7]),
        Likelihood(counts),
    )
    sizes = counts.sum(axis=1)
    mass = sum(
        w * stats.dirichlet_multinomial.pmf(counts, a, sizes)
        for w, a in zip(weights, alphas, strict=True)
    )
    orderings = stats.multinomial.logpmf(counts, sizes, [1 / 3] * 3) + sizes * np.log(3)
    found = data.estimate(weights, np.log(alphas), np.zeros(3))
    assert found.client_likelihood + orderings == pytest.approx(np.log(mass))

    peak = data.climb(weights, np.log(alphas), np.zeros(3), 500)
    slope = optimize.approx_fprime(
        peak.log_alphas.ravel(),
        lambda x: data.estimate(peak.weights, x.reshape(2, 3), np.zeros(3)).log_posterior,
        1e-6,
    )
    assert np.abs(slope).max() < 0.06


@pytest.mark.parametrize("components", [1, 2, 6])
def test_it_finds_the_number_of_components_and_their_clients(components):
    alphas = 0.3 + 6 * np.eye(components, 8)
    counts, truth = draw_counts(np.full(components, 1 / components), alphas, 60, 600, 1)
    modm = MoDMSampler.fit(counts)
    assert modm.num_components == components
    assert modm.fit_report.doubts == ()
    favourite = modm.component_alphas.argmax(axis=1)
    # Knowing the true alphas, the best guess is the client's commonest favoured class.
    best = (counts[:, :components].argmax(axis=1) == truth).mean()
    assert (favourite[modm.fit_report.assignments] == truth).mean() > best - 0.005


def test_components_that_differ_only_in_concentration():
    alphas = [[0.2] * 5, [30] * 5]
    counts, _ = draw_counts([0.4, 0.6], alphas, 300, 5000, 2)
    modm = MoDMSampler.fit(counts)
    assert modm.component_alphas == pytest.approx(np.array(alphas[::-1]), rel=0.12)
    assert modm.mixture_weights == pytest.approx([0.6, 0.4], abs=0.02)


def test_a_fit_simulates_its_federation_sizes_and_all():
    counts, _ = draw_counts(EXAMPLE_WEIGHTS, EXAMPLE, [20, 50, 120], 400, 3)
    modm = MoDMSampler.fit(counts, num_clients=300, seed=1)
    sizes = sizes_of(modm.partition(BALANCED))
    on_first_two = modm.counts[:, :2].sum(axis=1) > 0.85 * sizes
    assert np.median(sizes[on_first_two]) == pytest.approx(120, rel=0.05)
    assert sizes.mean() == pytest.approx(counts.sum(axis=1).mean(), rel=0.05)
    assert error(MoDMSampler.fit(modm.counts).component_alphas, EXAMPLE) < 0.3


def test_columns_name_classes_and_empty_ones_are_kept_out():
    counts, _ = draw_counts([1], [[8, 2]], 50, 100, 4)
    table = pd.DataFrame({"dog": [*counts[:, 0], 0], "eel": 0, "cat": [*counts[:, 1], 0]})
    modm = MoDMSampler.fit(table)
    assert (modm.num_clients, modm.fit_report.assignments[-1]) == (100, -1)
    modm.partition(["cat", "dog", "eel"] * 5000)
    assert modm.counts.mean(axis=0) == pytest.approx([10, 40, 0], abs=2)
    assert np.array_equal(MoDMSampler.fit(table).component_alphas, modm.component_alphas)


@pytest.mark.parametrize(
    ("counts", "told", "doubt"),
    [
        (draw_counts([1], [[1] * 5], 50, 300, 0)[0], 3, "supports 1 of the 3 components"),
        (draw_counts([1], [[1] * 5], 50, 5, 0)[0], None, "fewer than 10 clients"),
        (draw_counts([1], [[1] * 5], 1, 500, 0)[0], None, "factor of 2"),
        (draw_counts([1], [[1e6] * 5], 50, 200, 0)[0], None, "factor of 2"),
        (np.tile(100 * np.eye(4), (20, 1)), None, "factor of 2"),
        (np.full((50, 3), 10), None, "factor of 2"),
        (np.full((50, 3), 10), 4, "supports 1 of the 4"),
    ],
)
def test_a_fit_that_the_data_cannot_support_says_so(counts, told, doubt, caplog):
    assert doubt in " ".join(MoDMSampler.fit(counts, told).fit_report.doubts)
    assert doubt in caplog.text


@pytest.mark.parametrize(
    ("counts", "told", "message"),
    [
        ([1, 2, 3], None, "clients x classes"),
        ([[1, 2]], None, "at least 2 clients"),
        ([[1, 0], [2, 0]], None, "2 classes"),
        ([[0.2, 0.8], [0.5, 0.5]], None, "Multiply shares"),
        ([[1, -2], [1, 1]], None, "not negative"),
        ([[1, np.nan], [1, 1]], None, "finite"),
        ([[1, 1e30], [1, 1]], None, "the limit is"),
        ([[1, 2], [2, 1]], 3, "Cannot fit 3 components to 2 clients"),
        ([[1, 2], [2, 1]], 0, "at least 1"),
    ],
)
def test_bad_counts(counts, told, message):
    with pytest.raises(ValueError, match=message):
        MoDMSampler.fit(counts, told)


@pytest.mark.filterwarnings("error")
def test_odd_tables_give_finite_fits():
    rng = np.random.default_rng(0)
    for _ in range(25):
        counts = rng.choice([0, 0, 1, 3, 10**8], rng.integers(2, 9, size=2))
        counts[:2, :2] += np.eye(2, dtype=int)
        modm = MoDMSampler.fit(counts, rng.choice([None, 2]), sizes="equal")
        assert np.array_equal(modm.component_alphas.min(axis=0) > 0, counts.any(axis=0))
