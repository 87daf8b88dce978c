"""How sizes and shares meet the rows that there are."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from tests.partitioning.helpers import (
    BALANCED,
    BIMODAL,
    dirichlet,
    disjoint,
    example,
    histograms,
    shares_of,
    sizes_of,
)
from unbitrium_flwr.partitioning import LogNormalSizes, MoDMSampler


def with_supply(supply):
    return np.repeat(np.arange(len(supply)), supply)


def test_default_is_the_largest_equal_size_with_the_drawn_shares():
    modm = example()
    parts = modm.partition(BALANCED)
    (size,) = set(sizes_of(parts))
    busiest = modm.drawn_shares.sum(axis=0).max()
    assert size * busiest <= 6000.5 < (size + 1) * busiest
    assert np.abs(histograms(parts, BALANCED) - size * modm.drawn_shares).max() < 2
    assert disjoint(parts)
    assert all(rows.dtype == np.int64 for rows in parts)


def test_rounding_makes_no_clusters_of_its_own():
    counts = histograms(dirichlet(1e6, 8000, sizes=5).partition(BALANCED), BALANCED)
    # Five of ten classes, picked at random, have this correlation between any two.
    assert np.corrcoef(counts.T)[np.triu_indices(10, 1)] == pytest.approx(-1 / 9, abs=0.05)


def test_rows_are_picked_and_ordered_at_random():
    labels = with_supply([5000, 5000])
    (rows,) = dirichlet(1e6, 1, sizes=2000).partition(labels)
    assert labels[rows[:1000]].mean() == pytest.approx(0.5, abs=0.06)
    assert (rows % 5000).mean() == pytest.approx(2500, abs=130)


@pytest.mark.parametrize("clients", [100, 10_000])
def test_all_rows_keeps_sizes_equal_and_moves_no_more_than_it_must(clients):
    modm = MoDMSampler(2, [0.5, 0.5], BIMODAL, clients, use_all_rows=True)
    parts = modm.partition(BALANCED)
    assert set(sizes_of(parts)) == {60_000 // clients}
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(60_000))
    least = np.maximum(modm.drawn_shares.mean(axis=0) - 0.1, 0).sum()
    shift = np.abs(shares_of(parts, BALANCED) - modm.drawn_shares).sum(axis=1) / 2
    found = modm.diagnostics
    assert found.moved_rows / 60_000 == pytest.approx(least, abs=0.005)
    assert (found.mean_share_shift, found.max_share_shift) == pytest.approx(
        (shift.mean(), shift.max())
    )
    assert found.short_classes == ("0", "1", "2", "3", "4")


def test_all_rows_lets_sizes_give_way_to_zeros():
    labels = with_supply([30, 101])
    modm = MoDMSampler(2, [0.5, 0.5], [[1, 0], [1, 1]], 4, use_all_rows=True, assignment="ordered")
    assert sorted(sizes_of(modm.partition(labels))) == [15, 15, 50, 51]
    assert modm.diagnostics.size_shift == pytest.approx(0.5 - 30 / 131)


def test_one_rare_class_gives_way_and_is_reported(caplog):
    labels = with_supply([6000] * 9 + [3])
    modm = dirichlet(1, 100)
    assert sizes_of(modm.partition(labels)).min() > 450
    found = modm.diagnostics
    assert found.short_classes == ("9",)
    assert found.mean_share_shift == pytest.approx(modm.drawn_shares[:, 9].mean(), abs=0.01)
    assert "ran out" in caplog.text
    assert set(sizes_of(dirichlet(1, 100, rare_below=0).partition(labels))) == {1}


def test_a_class_that_is_merely_smaller_keeps_its_share(caplog):
    modm = dirichlet(1, 100)
    modm.partition(with_supply([6000] * 9 + [2000]))
    assert modm.diagnostics.max_share_shift < 0.02
    assert not caplog.text


@pytest.mark.parametrize("alpha", [1e-6, 1e-3, 0.05, 1, 1e3, 1e6])
def test_no_seed_fails_on_a_long_tail(alpha):
    labels = with_supply(np.ceil(500 * 0.88 ** np.arange(50)).astype(int))
    for seed in range(8):
        parts = dirichlet(alpha, 200, seed, min_size=10, sizes="lognormal").partition(labels)
        assert sizes_of(parts).min() >= 10
        assert disjoint(parts)


def test_given_sizes_are_met_exactly():
    assert set(sizes_of(example(sizes=590).partition(BALANCED))) == {590}
    assert sizes_of(example(3, sizes=[1, 50_000, 7]).partition(BALANCED)).tolist() == [1, 50_000, 7]


def test_lognormal_sizes():
    logs = np.log(sizes_of(dirichlet(1, 400, sizes=LogNormalSizes(0.5)).partition(BALANCED)))
    assert logs.std() == pytest.approx(0.5, abs=0.06)
    assert np.exp(logs).sum() > 50_000
    rule = LogNormalSizes(0, median=[10, 20, 40])
    modm = example(sizes=rule)
    assert np.array_equal(sizes_of(modm.partition(BALANCED)), 10 << modm.assignments)
    assert sizes_of(modm.partition(BALANCED[:1000])).max() < 20


def test_replacement_keeps_the_shares_of_a_rare_class():
    labels = with_supply([997, 3])
    modm = dirichlet(1e6, 10, replace=True)
    assert histograms(modm.partition(labels), labels, 2).tolist() == [[50, 50]] * 10
    assert modm.diagnostics.moved_rows == 0


def test_multinomial_counts_have_the_dirichlet_multinomial_variance():
    modm = dirichlet([20, 20], 5000, sizes=10, multinomial=True, replace=True)
    modm.partition([0, 1])
    assert modm.counts[:, 0].var() == pytest.approx(10 * 0.25 * 50 / 41, rel=0.06)


def feasible(allowed, sizes, supply):
    """Ask a linear program whether clients can be given these sizes."""
    clients, classes = allowed.shape
    return linprog(
        np.zeros(allowed.size),
        A_ub=np.tile(np.eye(classes), clients),
        b_ub=supply,
        A_eq=np.repeat(np.eye(clients), classes, axis=1),
        b_eq=sizes,
        bounds=[(0, None if may else 0) for may in allowed.ravel()],
    ).success


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.sampled_from(["equal", "lognormal", "given"]), st.booleans())
def test_every_possible_request_is_met_and_no_other(seed, sizes, use_all_rows):
    rng = np.random.default_rng(seed)
    components, classes, clients = rng.integers(1, [7, 8, 13])
    supply = rng.choice([1, 4, 15, 60], classes)
    alphas = rng.choice([0, 0, 0, 1e-6, 0.3, 1e6], (components, classes))
    alphas[np.arange(components), rng.integers(classes, size=components)] = 1
    min_size = int(rng.integers(1, 5))
    least = np.full(clients, min_size)
    if sizes == "given":
        sizes = least = least + rng.integers(8, size=clients)
        use_all_rows = False
    options = {"sizes": sizes, "min_size": min_size, "use_all_rows": use_all_rows}
    weights = rng.dirichlet(np.ones(components))
    modm = MoDMSampler(
        components, weights, alphas, clients, seed, multinomial=seed % 3 == 0, **options
    )
    allowed, labels = alphas[modm.assignments] > 0, with_supply(supply)
    if not feasible(allowed, least, supply) or (use_all_rows and not allowed.any(axis=0).all()):
        with pytest.raises(ValueError, match=r"Lower num_clients|turn use_all_rows off"):
            modm.partition(labels)
        return
    parts = modm.partition(labels)
    found = sizes_of(parts)
    assert disjoint(parts)
    assert not histograms(parts, labels, classes)[~allowed].any()
    assert (found >= least).all()
    if use_all_rows:
        assert found.sum() == len(labels)
    elif not isinstance(sizes, str):
        assert np.array_equal(found, sizes)
    elif sizes == "equal":
        assert len(set(found)) == 1


def test_a_chain_of_swaps_finds_the_only_way():
    # Client k may hold class k or k + 1, and wants k + 1. The last may hold only its own.
    alphas = 1e-6 * np.eye(30) + 1e6 * np.eye(30, k=1)
    modm = MoDMSampler(30, np.full(30, 1 / 30), alphas, 30, sizes=5, assignment="ordered")
    labels = with_supply([5] * 30)
    assert np.array_equal(histograms(modm.partition(labels), labels, 30), 5 * np.eye(30))


def test_held_out_rows_have_the_training_shares():
    modm = example()
    parts = modm.partition(BALANCED)
    for client, rows in enumerate(parts):
        train, test = modm.hold_out(client, 0.25)
        assert sorted([*train, *test]) == sorted(rows)
        assert len(test) == round(len(rows) / 4)
        whole, held = histograms([rows, test], BALANCED)
        assert np.abs(held - whole * len(test) / len(rows)).max() < 1


def test_a_repeated_row_is_never_on_both_sides():
    modm = dirichlet(1, 1, replace=True, sizes=200)
    modm.partition(BALANCED[:30])
    train, test = modm.hold_out(0)
    assert len(train) + len(test) == 200
    assert not set(train) & set(test)


@pytest.mark.parametrize("options", [{}, {"use_all_rows": True}, {"sizes": LogNormalSizes(0.3)}])
def test_a_matched_test_split_has_the_training_shares(options):
    modm, test_labels = example(20, **options), BALANCED[:10_000]
    twin = modm.matched()
    with pytest.raises(ValueError, match="Nothing is partitioned yet"):
        twin.partition(test_labels)
    train = modm.partition(BALANCED)
    test = twin.partition(test_labels)
    gap = np.abs(shares_of(train, BALANCED) - shares_of(test, test_labels))
    assert (gap * sizes_of(test)[:, None]).max() < 3
    assert sizes_of(test) == pytest.approx(sizes_of(train) / 6, abs=2.5)
    assert disjoint(test)


def test_a_matched_split_pairs_classes_by_name():
    modm = MoDMSampler(2, [0.5, 0.5], [{"a": 1, "b": 1}, {"c": 1}], 2, assignment="ordered")
    modm.partition(list("abc") * 10)
    labels = np.array(list("ccbb"))
    assert [set(labels[rows]) for rows in modm.matched().partition(labels)] == [{"b"}, {"c"}]
    with pytest.raises(ValueError, match="Class d is not in the training split"):
        modm.matched().partition(list("abcd"))


@pytest.mark.parametrize(
    ("alphas", "options", "message"),
    [
        (1, {"min_size": 11}, "10 clients need 110 rows, but the data has 100"),
        (1, {"sizes": 11}, "replace=True"),
        ([1, 0], {"sizes": 6}, "allow only the 50 rows of class 0"),
        ([1, 0], {"use_all_rows": True}, "cannot place class 1"),
        (1, {"sizes": 9, "use_all_rows": True}, "add up to 100 rows, not 90"),
        (1, {"replace": True, "use_all_rows": True}, "exclude each other"),
        (1, {"sizes": "log-normal"}, "Did you mean 'lognormal'"),
        (1, {"sizes": [5, 5]}, "2 entries, but num_clients is 10"),
        (1, {"sizes": [2.5] * 10}, "whole numbers"),
        (1, {"sizes": 2, "min_size": 3}, "at least min_size"),
        (1, {"sizes": 10**9, "replace": True}, "the limit is"),
        (1, {"sizes": LogNormalSizes([1, 2])}, "each of the 1 components"),
        (1, {"min_size": 0}, "min_size must be"),
        (1, {"assignment": "independant"}, "Did you mean 'independent'"),
        (1, {"rare_below": 2}, "rare_below"),
        ([1, 1, 1], {}, "3 alphas, but the data has 2 classes"),
        ([0, 0], {}, "no alpha above 0"),
        ([1, -1], {}, "not negative"),
        ([1, 1e300], {}, "An alpha is 0 or from"),
    ],
)
def test_an_impossible_request_says_what_to_change(alphas, options, message):
    with pytest.raises(ValueError, match=message):
        dirichlet(alphas, 10, **options).partition([0, 1] * 50)


def test_limits_are_refused_quickly():
    with pytest.raises(ValueError, match="the limit is"):
        dirichlet(1, 10**12)
    with pytest.raises(ValueError, match="Check that the labels are classes"):
        dirichlet(1, 20_000).partition(np.arange(30_000))
