"""Presets, and mixtures written as text."""

import json

import numpy as np
import pytest

from tests.partitioning.helpers import BALANCED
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
