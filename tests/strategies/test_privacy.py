"""No single client's drift leaves a round."""

import gc
import json
import logging
import re
from types import FunctionType, ModuleType

import numpy as np
import pytest

from tests.strategies.harness import Client, assert_reports, reference, small_model, trained

COUNTS = {"drift-clients", "drift-rejected", "drift-failed"}
MEANS = {"drift-mean", "relative-drift-mean", "drift-severity"}
SPREAD = {f"{prefix}drift-{stat}" for prefix in ("", "relative-") for stat in ("max", "std")}
EVERYTHING = COUNTS | MEANS | SPREAD | {"drift-dissimilarity"}


def drift_keys(metrics):
    return {key for key in metrics if "drift" in key}


@pytest.mark.parametrize(
    ("count", "expected"), [(1, COUNTS), (2, COUNTS | MEANS), (4, COUNTS | MEANS)]
)
def test_few_replies_reveal_less_and_the_log_says_so_once(api, warnings, count, expected):
    model, strategy = small_model(), api.wrap(api.make(), by_layer=True)
    for number in (1, 2):
        clients = [*trained(model, count), Client({}), Client(error="gone")]
        assert drift_keys(api.run(strategy, model, clients, number)[1]) == expected
    assert sum("min_clients=" in line for line in warnings()) == 1


@pytest.mark.parametrize(
    ("count", "options"), [(5, {}), (2, {"min_clients": 2}), (1, {"min_clients": 1})]
)
def test_everything_is_reported_from_the_threshold_on(api, count, options):
    model = small_model()
    _, metrics = api.run(api.wrap(api.make(), **options), model, trained(model, count))
    assert drift_keys(metrics) == EVERYTHING


def numbers_in(*roots):
    """Every number that can be reached from the roots, also inside arrays and text."""
    seen, queue, found = set(), list(roots), []
    while queue:
        item = queue.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, float | np.floating | np.ndarray):
            found += np.ravel(item).tolist()
        elif isinstance(item, str):
            found += map(float, re.findall(r"\d+\.\d+(?:e[-+]?\d+)?", item))
        else:
            queue += gc.get_referents(item)
    return np.array(found)


@pytest.mark.parametrize("inner", ["FedAvg", "FedMedian"])
@pytest.mark.parametrize("count", [1, 2, 4, 6])
def test_nothing_emitted_or_kept_holds_a_clients_drift(
    api, inner, count, caplog, capfd, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG, logger="flwr")
    model = small_model()
    clients = [trained(model, 1, seed=k, step=37.0 * 1.7**k)[0] for k in range(count)]
    broken = Client(model | {"b": np.full(4, np.nan, np.float32)}, 1, clients[0].metrics)
    strategy = api.wrap(api.make(inner), by_layer=True)
    _, metrics = api.run(strategy, model, [*clients, broken])

    logged = [(record.getMessage(), record.args) for record in caplog.records]
    emitted = numbers_in(strategy, strategy.state_dict(), metrics, logged, *capfd.readouterr())
    size = np.sqrt(sum((array**2).sum() for array in model.values()))
    drifts = np.sort(reference(model, clients)[2])

    def leaks(drift):
        forms = (drift, drift / size, drift**2)
        return any(np.isclose(emitted, form, rtol=6e-4, atol=0).any() for form in forms)

    # Finding the max, where it is reported, shows that the search works.
    assert [leaks(drift) for drift in drifts] == [False] * (count - 1) + [count >= 5]
    assert not list(tmp_path.iterdir())


def test_normalising_across_rounds_hides_magnitudes_and_resumes(api, caplog):
    caplog.set_level(logging.INFO, logger="flwr")
    model = small_model()
    first, second = (api.wrap(api.make(), normalize_rounds=True) for _ in range(2))
    early, late = trained(model, 5, step=3.0), trained(model, 5, seed=1, step=1.0)
    unit, raw = reference(model, early)[1]["drift-mean"], reference(model, late)[1]

    assert api.run(first, model, [Client(model)] * 4)[1]["normalized-drift-mean"] == 0
    assert api.run(first, model, early, 2)[1]["normalized-drift-mean"] == 1
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    _, metrics = api.run(second, model, late, 3)

    expected = {f"normalized-{k}": raw[k] / unit for k in ("drift-mean", "drift-max", "drift-std")}
    assert_reports(metrics, expected)
    assert drift_keys(metrics) == {*expected, *COUNTS, "drift-severity", "drift-dissimilarity"}
    assert not np.isclose(numbers_in(caplog.text), raw["drift-mean"], rtol=1e-3).any()


@pytest.mark.parametrize("state", [{}, {"version": 2}, {"version": 1, "baseline": -1.0}])
def test_a_foreign_state_is_refused(api, state):
    with pytest.raises(ValueError, match="state"):
        api.wrap(api.make()).load_state_dict(state)
