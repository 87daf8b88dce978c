import math

import pytest

from unbitrium_flwr.metrics import DriftSummary, Severity

TABLE = [
    (0.0, 0.01, "Minimal", "FedAvg works"),
    (0.01, 0.1, "Low", "Monitor"),
    (0.1, 0.5, "Moderate", "Consider FedProx"),
    (0.5, 1.0, "High", "Use regularization"),
    (1.0, math.inf, "Severe", "Reduce local epochs or use SCAFFOLD"),
]


@pytest.mark.parametrize(("level", "row"), list(enumerate(TABLE)))
def test_a_band_includes_its_lower_edge(level, row):
    low, high, label, action = row
    severity = Severity.of(low)
    assert severity == Severity.of(math.nextafter(high, 0)) == level
    assert (severity.band, severity.label, severity.action) == ((low, high), label, action)


def test_other_edges():
    assert [Severity.of(x, edges=(1, 2, 3, 4)) for x in (0.5, 2, math.inf)] == [0, 2, 4]


@pytest.mark.parametrize("edges", [(1, 2, 3), (0, 1, 2, 3), (1, 1, 2, 3), (1, 2, 3, math.nan)])
def test_bad_edges(edges):
    with pytest.raises(ValueError, match="edges"):
        Severity.of(0.1, edges)


@pytest.mark.parametrize("drift", [-0.1, math.nan])
def test_bad_drift(drift):
    with pytest.raises(ValueError, match="drift"):
        Severity.of(drift)
    with pytest.raises(ValueError, match="drift"):
        DriftSummary.of([1.0, drift], 1.0)


@pytest.mark.parametrize("unit", [1e-200, 1.0, 1e200])
def test_summary_is_unweighted_and_of_the_population(unit):
    summary = DriftSummary.of([x * unit for x in (2, 4, 4, 4, 5, 5, 7, 9)], 10 * unit)
    expected = pytest.approx((5, 9, 2))
    assert (summary.mean / unit, summary.max / unit, summary.std / unit) == expected


def test_a_zero_model_has_no_relative_drift_or_severity():
    summary = DriftSummary.of([1.0, 2.0], 0.0)
    assert (summary.mean, summary.relative(summary.mean), summary.severity) == (1.5, None, None)
