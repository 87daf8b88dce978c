"""The invariants, test distributions, edge cases and metrics of the MoDM specification."""

import gzip
import hashlib
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from tests.partitioning.helpers import (
    BALANCED,
    BIMODAL,
    dirichlet,
    disjoint,
    example,
    histograms,
    same,
    shares_of,
    sizes_of,
)
from unbitrium_flwr.partitioning import PRESETS, MoDMSampler

FASHION = Path("/usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz")


@pytest.fixture(params=["balanced", "fashion-mnist"], scope="module")
def labels(request):
    if request.param == "balanced":
        return BALANCED
    if not FASHION.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    return np.frombuffer(gzip.decompress(FASHION.read_bytes()), np.uint8, offset=8)


@pytest.mark.parametrize("weights", [[0.5, 0.6], [0.33, 0.66], [1.5, -0.5], [np.nan, 1], [0, 0]])
def test_weights_must_form_a_distribution(weights):
    with pytest.raises(ValueError, match="weights"):
        MoDMSampler(2, weights, BIMODAL, 10)


@pytest.mark.parametrize("assignment", ["systematic", "independent"])
def test_every_client_is_categorical_in_the_weights(assignment):
    draws = np.array([example(4, seed, assignment=assignment).assignments for seed in range(1500)])
    for client in draws.T:
        seen = np.bincount(client, minlength=3)
        assert stats.chisquare(seen, [450, 600, 450]).pvalue > 1e-3
        assert stats.chisquare(seen).pvalue < 1e-3
    all_alike = (draws == draws[:, :1]).all(axis=1).mean()
    expected = 0.3**4 + 0.4**4 + 0.3**4 if assignment == "independent" else 0
    assert all_alike == pytest.approx(expected, abs=0.015)


def test_component_sizes_are_within_one_of_their_expectation():
    for clients in range(1, 60):
        members = np.bincount(example(clients, clients).assignments, minlength=3)
        assert np.abs(members - clients * np.array([0.3, 0.4, 0.3])).max() < 1


@pytest.mark.parametrize("alpha", [0.1, 0.5, 5])
def test_one_component_is_a_dirichlet(labels, alpha):
    parts = [p for seed in range(20) for p in dirichlet(alpha, 50, seed).partition(labels)]
    shares = shares_of(parts, labels)
    rng = np.random.default_rng(0)

    def p_value(candidate):
        reference = rng.dirichlet([candidate] * 10, 20_000)
        return stats.ks_2samp((shares**2).sum(axis=1), (reference**2).sum(axis=1)).pvalue

    assert p_value(alpha) > 1e-3
    assert max(p_value(alpha * 1.25), p_value(alpha / 1.25)) < 1e-3


@pytest.mark.parametrize(
    "alphas",
    [
        [0.2, 0.5, 0.9, 0.99, 0.3],
        [0.2, 0.5, 0.9, 0.7, 4],
        [0.2, 1, 3, 40, 0.7],
        [0.1, 0.15, 0.05, 0.1, 0.05],
        [1e6, 2e6, 1e6, 1e6, 1e6],
    ],
)
def test_drawn_shares_have_beta_marginals(alphas):
    modm = dirichlet(alphas, 20_000, replace=True)
    modm.partition(np.arange(5))
    for share, alpha in zip(modm.drawn_shares.T, alphas, strict=True):
        edges = np.clip(stats.beta(alpha, sum(alphas) - alpha).ppf(np.arange(1, 20) / 20), 1e-30, 1)
        edges = np.unique(edges[edges < 0.9999])
        expected = np.diff([0, *stats.beta(alpha, sum(alphas) - alpha).cdf(edges), 1])
        seen = np.bincount(np.searchsorted(edges, share), minlength=len(expected))
        assert stats.chisquare(seen, 20_000 * expected).pvalue > 1e-4


def test_vanishing_alphas_pick_one_class_in_proportion():
    modm = dirichlet([1e-6, 2e-6, 5e-6], 8000, replace=True, sizes=10)
    counts = histograms(modm.partition(np.arange(3)), np.arange(3), 3)
    assert (counts.max(axis=1) == 10).mean() > 0.999
    assert stats.chisquare(np.bincount(counts.argmax(axis=1)), [1000, 2000, 5000]).pvalue > 1e-3


def test_a_seed_repeats_and_another_differs(labels):
    modm = example()
    first = modm.partition(labels)
    assert same(first, modm.partition(labels))
    assert same(first, example().partition(labels))
    assert not same(first, example(seed=43).partition(labels))


def test_another_process_gets_the_same_partition_with_numpy_alone():
    program = """
import hashlib, os, sys
os.cpu_count = lambda: 1
import numpy as np
from unbitrium_flwr.partitioning import MoDMSampler
labels = [f"class {i % 300}" for i in range(30_000)]
parts = MoDMSampler(2, [0.5, 0.5], [0.1, 2], 2000, 7, use_all_rows=True).partition(labels)
assert not {"datasets", "flwr", "matplotlib", "pandas", "scipy"} & sys.modules.keys()
print(hashlib.sha256(np.concatenate(parts)).hexdigest())
"""
    theirs = subprocess.check_output([sys.executable, "-c", program], text=True)
    labels = [f"class {i % 300}" for i in range(30_000)]
    parts = MoDMSampler(2, [0.5, 0.5], [0.1, 2], 2000, 7, use_all_rows=True).partition(labels)
    assert theirs.strip() == hashlib.sha256(np.concatenate(parts)).hexdigest()


def test_bimodal_label_skew(labels):
    modm = MoDMSampler(2, [0.5, 0.5], BIMODAL, 100)
    parts = modm.partition(labels)
    shares, first = shares_of(parts, labels), modm.assignments == 0
    assert first.sum() == 50
    assert shares[first, :2].sum(axis=1).mean() == pytest.approx(20 / 20.8, abs=0.02)
    assert shares[~first, 2:5].sum(axis=1).mean() == pytest.approx(30 / 30.7, abs=0.02)
    distance = np.abs(shares[:, None] - shares).sum(axis=2)
    together = first[:, None] == first
    assert distance[together].max() < distance[~together].min()
    assert disjoint(parts)


def test_multimodal_with_varying_sizes(labels):
    alphas = 0.2 + 8 * np.eye(4, 10)
    modm = MoDMSampler(4, [0.1, 0.2, 0.3, 0.4], alphas, 200)
    shares = shares_of(modm.partition(labels), labels)
    assert modm.diagnostics.component_sizes == (20, 40, 60, 80)
    assert shares.mean(axis=0).argmax() == 3
    for component, alpha in enumerate(alphas):
        theirs = shares[modm.assignments == component]
        assert theirs.mean(axis=0) == pytest.approx(alpha / 10, abs=0.08)
    # A Dirichlet's total variance is (1 - sum of squared means) / (sum of alphas + 1).
    variance = (1 - 0.82**2 - 9 * 0.02**2) / 11
    assert modm.diagnostics.intra_component_variance == pytest.approx(variance, rel=0.25)


def test_each_domain_has_its_own_classes(labels):
    modm = MoDMSampler.from_mixture(PRESETS["cross-domain"](10), 100)
    by_domain = shares_of(modm.partition(labels), labels).reshape(100, 5, 2).sum(axis=2)
    assert by_domain.argmax(axis=1).tolist() == modm.assignments.tolist()
    assert modm.diagnostics.component_sizes == (20,) * 5


def test_one_component_for_each_client(labels):
    modm = MoDMSampler(10, [0.1] * 10, 0.01 + 100 * np.eye(10), 10)
    shares = shares_of(modm.partition(labels), labels)
    assert sorted(modm.assignments) == list(range(10))
    assert shares.argmax(axis=1).tolist() == modm.assignments.tolist()
    assert modm.diagnostics.inter_component_emd > 0.98
    assert modm.diagnostics.intra_component_variance == 0


@pytest.mark.parametrize("assignment", ["systematic", "independent", "ordered"])
@pytest.mark.parametrize("weights", [[0, 0.3, 0.7], [0.3, 0, 0.7], [0.3, 0.7, 0]])
def test_a_component_without_weight_gets_no_client(labels, weights, assignment):
    modm = MoDMSampler(3, weights, [1, 2, 3], 999, assignment=assignment)
    modm.partition(labels)
    assert weights.index(0) not in modm.assignments
    assert modm.diagnostics.num_components == 2


@pytest.mark.parametrize("options", [{}, {"use_all_rows": True}, {"multinomial": True}])
def test_degenerate_concentration(labels, options):
    modm = MoDMSampler(2, [0.5, 0.5], [[1e6] + [0] * 9, [1] * 10], 20, **options)
    parts = modm.partition(labels)
    for rows in itertools.compress(parts, modm.assignments == 0):
        assert set(labels[rows]) == {0}
    assert sizes_of(parts).min() > 400


def test_metrics_against_their_definitions(labels):
    modm = example(sizes="lognormal")
    parts = modm.partition(labels)
    shares, found = shares_of(parts, labels), modm.diagnostics
    means = np.array([shares[modm.assignments == m].mean(axis=0) for m in range(3)])
    pairs = [np.abs(a - b).sum() / 2 for a, b in itertools.combinations(means, 2)]
    assert (found.num_components, found.component_sizes) == (3, (30, 40, 30))
    assert found.inter_component_emd == pytest.approx(np.mean(pairs))
    spread = np.square(shares - means[modm.assignments]).sum(axis=1).mean()
    assert found.intra_component_variance == pytest.approx(spread, rel=1e-5)
    assert found.unused_rows == 60_000 - sizes_of(parts).sum()
    assert np.array_equal(modm.counts, histograms(parts, labels))


def test_emd_spans_zero_to_one():
    apart, alone = MoDMSampler(2, [0.5, 0.5], [[1, 0], [0, 1]], 4), dirichlet(1, 4)
    for modm, expected in ((apart, 1), (alone, 0)):
        modm.partition([0, 1] * 20)
        assert modm.diagnostics.inter_component_emd == expected


def test_client_order_hides_the_components():
    shuffled, ordered = example(1000).assignments, example(1000, assignment="ordered").assignments
    assert ordered.tolist() == sorted(shuffled)
    assert abs(stats.spearmanr(shuffled, np.arange(1000)).statistic) < 0.1
    assert (shuffled[1:] == shuffled[:-1]).mean() == pytest.approx(0.34, abs=0.05)


@pytest.mark.parametrize("epsilon", [0.1, 1, 3])
def test_private_assignments_spend_exactly_epsilon(epsilon):
    modm = example(300_000)
    released = modm.private_assignments(epsilon)
    table = np.bincount(3 * modm.assignments + released).reshape(3, 3)
    law = (1 + np.expm1(epsilon) * np.eye(3)) / (np.exp(epsilon) + 2)
    # Six standard errors: the noise has no seed.
    assert table / table.sum(axis=1, keepdims=True) == pytest.approx(law, abs=0.01)


def test_private_noise_follows_no_seed():
    np.random.seed(0)  # noqa: NPY002
    first = example(1000).private_assignments(1)
    np.random.seed(0)  # noqa: NPY002
    assert not np.array_equal(first, example(1000).private_assignments(1))
    assert np.array_equal(example().private_assignments(1e6), example().assignments)


@pytest.mark.parametrize("epsilon", [0, -1, np.inf, np.nan])
def test_epsilon_must_mean_something(epsilon):
    with pytest.raises(ValueError, match="epsilon"):
        example().private_assignments(epsilon)
