import numpy as np
import pytest
from scipy import stats

from unbitrium_flwr.report.statistics import paired_difference


def test_the_interval_is_that_of_a_paired_t_test():
    arm, baseline = np.array([0.81, 0.78, 0.85, 0.80]), np.array([0.79, 0.78, 0.80, 0.77])
    for comparisons in (1, 5):
        expected = stats.ttest_rel(arm, baseline).confidence_interval(1 - 0.05 / comparisons)
        found = paired_difference(list(arm - baseline), comparisons, resolution=1e-4)
        assert (found.low, found.high) == pytest.approx(expected)


@pytest.mark.parametrize(("seeds", "arms"), [(2, 1), (3, 4), (5, 10)])
def test_equal_arms_are_called_different_in_at_most_one_study_of_twenty(seeds, arms):
    scores = np.random.default_rng(0).normal(0.8, 0.01, (1000, arms + 1, seeds))
    alarms = [
        any(
            paired_difference((arm - study[0]).tolist(), arms, 1e-4).verdict in ("better", "worse")
            for arm in study[1:]
        )
        for study in scores
    ]
    assert 0.02 < np.mean(alarms) < 0.065  # 0.05, and two standard errors


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([0.3], "too few seeds"),
        ([0.05, 0.052, 0.049], "better"),
        ([-0.05, -0.052, -0.049], "worse"),
        ([0.05, -0.01, 0.02], "not settled"),
        ([1 / 360] * 3, "not settled"),  # one test image, three times by chance
    ],
)
def test_verdicts(differences, verdict):
    assert paired_difference(differences, 1, resolution=1 / 360).verdict == verdict


def test_the_advised_number_of_seeds_settles_such_a_gap_four_times_in_five():
    gaps = [0.05, -0.01, 0.02]
    seeds = paired_difference(gaps, 2, 1e-4).seeds_to_settle
    studies = np.random.default_rng(0).normal(np.mean(gaps), np.std(gaps, ddof=1), (4000, seeds))
    assert 0.78 < np.mean(stats.ttest_1samp(studies, 0, axis=1).pvalue < 0.05 / 2) < 0.86
