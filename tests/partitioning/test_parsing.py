"""Presets, and mixtures written as text."""

import itertools
import json

import numpy as np
import pytest

from tests.partitioning.helpers import BALANCED, shares_of
from unbitrium_flwr.partitioning import PRESETS, LogNormalSizes, Mixture, MoDMSampler, parse_mixture


@pytest.mark.parametrize("classes", [1, 2, 3, 10, 62, 1000])
@pytest.mark.parametrize(
    ("name", "components"),
    {"bimodal": 2, "geographic": 4, "device-type": 3, "temporal": 4, "cross-domain": 5}.items(),
)
def test_presets_fit_any_number_of_classes(name, components, classes):
    mixture = parse_mixture(name, classes)
    assert mixture.alphas.shape == (components, classes)
    assert (mixture.alphas > 0).all()
    assert classes == 1 or len(np.unique(mixture.alphas, axis=0)) == components
    demand = mixture.weights @ (mixture.alphas / mixture.alphas.sum(axis=1, keepdims=True))
    assert demand.max() * classes < 1.1


@pytest.mark.parametrize("name", PRESETS)
def test_presets_cluster_and_leave_a_useful_share(name):
    for clients, share in ((2, 0.2), (20, 0.5), (100, 0.65)):
        modm = MoDMSampler.from_mixture(parse_mixture(name, 10), clients)
        modm.partition(BALANCED[:1797])
        assert modm.diagnostics.used_rows > share * 1797
    assert modm.diagnostics.inter_component_emd > 0.4


def test_the_temporal_trend_moves_one_way():
    alphas = parse_mixture("temporal", 10).alphas
    assert (np.diff(alphas @ np.arange(10) / alphas.sum(axis=1)) > 1).all()


def test_text_forms(tmp_path):
    assert parse_mixture(" Dirichlet: 0.25 ", 3).alphas.tolist() == [[0.25] * 3]
    assert parse_mixture("Device_Type", 3).weights.tolist() == [0.6, 0.3, 0.1]
    version_1 = """{"version": 1, "weights": [0.25, 0.75], "alphas": [[1, 2], [3, 0]],
        "class_names": ["dog", "cat"], "sizes": {"sigma": [0.5, 1], "median": [10, 20]}}"""
    path = tmp_path / "mixture.json"
    path.write_text(version_1, encoding="utf-8-sig")
    for text in (version_1, str(path), Mixture.from_json(version_1).to_json()):
        mixture = parse_mixture(text, 3, ["Cat", "Dog", "Eel"])
        assert mixture.weights.tolist() == [0.25, 0.75]
        assert mixture.alphas.tolist() == [[2, 1, 0], [0, 3, 0]]
        assert mixture.sizes == LogNormalSizes([0.5, 1], [10, 20])


def test_another_federations_classes_go_by_position(caplog):
    text = json.dumps({"weights": [1], "alphas": [[1, 2]], "class_names": ["flu", "cold"]})
    assert parse_mixture(text, 3).alphas.tolist() == [[1, 2, 0]]
    assert "flu -> 0, cold -> 1" in caplog.text
    with pytest.raises(ValueError, match="the data has only 1"):
        parse_mixture(text, 1)
    with pytest.raises(ValueError, match="Did you mean 'colds'"):
        parse_mixture(text, 2, ["colds", "flu"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bimodel", "Did you mean 'bimodal'"),
        ("", "Choose from: bimodal"),
        ("dirichlet", "dirichlet:0.1"),
        ("dirichlet:0", "above 0"),
        ("dirichlet:nan", "above 0"),
        ("missing.json", "no mixture file"),
        ("{'weights': [1]}", "not valid JSON"),
        ("[1, 2]", "should look like"),
        ('{"weights": [1]}', 'needs "weights" and "alphas"'),
        ('{"weights": [1], "alpha": [1]}', "Did you mean 'alphas'"),
        ('{"version": 2, "new": 1}', "Upgrade"),
        ('{"weights": [1], "alphas": [[1, 2]]}', "2 alphas, but the data has 3"),
        ('{"weights": [1], "alphas": [1, 2, 3]}', "one entry for each"),
        ('{"weights": [0.5, 0.5], "alphas": [[1, 2, 3], [1]]}', "equal length"),
        ('{"weights": [1], "alphas": [["a", 1, 1]]}', "must be numbers"),
        ('{"weights": [1], "alphas": [1], "sizes": 5}', '"sigma"'),
    ],
)
def test_bad_text_names_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        parse_mixture(text, 3)


SUPPLIES = {
    "balanced": [600] * 10,
    "two classes": [8800, 1200],
    "long tail": [5000, 3000, 1800, 1080, 648, 388, 233, 139, 83, 50],
}


@pytest.mark.parametrize("supply", SUPPLIES.values(), ids=SUPPLIES)
@pytest.mark.parametrize("text", [*PRESETS, "dirichlet:1"])
def test_presets_use_every_row_and_hardly_move_the_shares(text, supply):
    labels = np.repeat(range(len(supply)), supply)
    mixture = parse_mixture(text, len(supply))
    modm = MoDMSampler.from_mixture(mixture, 100, use_all_rows="auto")
    parts = modm.partition(labels)
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    moved = np.abs(shares_of(parts, labels, len(supply)) - modm.drawn_shares).sum(axis=1) / 2
    assert moved.mean() < 0.1
    assert modm.diagnostics.mean_share_shift == pytest.approx(moved.mean(), abs=1e-6)


@pytest.mark.parametrize("supply", [SUPPLIES["balanced"], SUPPLIES["long tail"]])
@pytest.mark.parametrize("name", PRESETS)
def test_clusters_stay_clear_when_every_row_is_used(name, supply):
    labels = np.repeat(range(10), supply)
    modm = MoDMSampler.from_mixture(parse_mixture(name, 10), 100, use_all_rows="auto")
    shares = shares_of(modm.partition(labels), labels)
    means = [shares[modm.assignments == m].mean(axis=0) for m in range(modm.num_components)]
    nearest = np.square(shares[:, None] - means).sum(axis=2).argmin(axis=1)
    assert (nearest == modm.assignments).mean() > 0.8
    drawn = [modm.drawn_shares[modm.assignments == m].mean(axis=0) for m in range(len(means))]
    gaps = [np.abs(a - b).sum() / 2 for a, b in itertools.combinations(drawn, 2)]
    assert modm.diagnostics.inter_component_emd > 0.9 * np.mean(gaps) > 0.3


def test_a_dirichlet_has_the_classes_frequencies_as_its_mean():
    labels = np.repeat([0, 1], [8800, 1200])
    for follow, mean in ((True, 0.88), (False, 0.5)):
        mixture = parse_mixture("dirichlet:5", 2)
        modm = MoDMSampler.from_mixture(mixture, 2000, follow_frequencies=follow, replace=True)
        modm.partition(labels)
        assert modm.drawn_shares[:, 0].mean() == pytest.approx(mean, abs=0.01)


@pytest.mark.parametrize(
    ("alphas", "options", "rows"),
    [([1, 1], {}, 100), ([1, 0], {}, 60), ([1, 1], {"sizes": 7}, 28)],
)
def test_auto_uses_the_rows_that_alphas_and_sizes_allow(alphas, options, rows):
    modm = MoDMSampler(1, [1], [alphas], 4, use_all_rows="auto", **options)
    assert len(set(np.concatenate(modm.partition([0] * 60 + [1] * 40)))) == rows
