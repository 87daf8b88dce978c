"""Watching a deployment: callbacks, the results folder and dry runs."""

import json

import numpy as np
import pytest

from tests.strategies.harness import Client, reference, small_model, trained
from tests.strategies.loops import FIT, MESSAGE, descents, make, run
from tests.strategies.test_privacy import numbers_in
from unbitrium_flwr import DriftController
from unbitrium_flwr.control import Decision
from unbitrium_flwr.control.presets import CONTROLLERS
from unbitrium_flwr.results import damage, files
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.trackers import TensorBoard

START = [np.full(6, 3.0)]


def store_of(out):
    return Manifest.read(out).runs[0].store(out)


def watched(api, trainers, rounds, **options):
    seen = []
    strategy = api.wrap(make(api, START), on_round=lambda *call: seen.append(call), **options)
    model, _ = run(api, strategy, START, trainers, rounds)
    assert [number for number, _ in seen] == list(range(1, len(seen) + 1))
    return model[0], [metrics for _, metrics in seen]


def test_each_round_is_told_once_with_its_evaluations_and_discarded_ones_too(api):
    model, rounds = watched(api, descents(lr=4.0, steps=2000), 5, controller=DriftController())
    assert [metrics["control-discarded"] for metrics in rounds[::4]] == [1, 0]
    assert rounds[0]["server/loss"] == 3
    assert rounds[-1]["server/loss"] == model.max()
    assert rounds[-1]["evaluate/loss"] == pytest.approx(model.sum())


def test_a_loop_of_ones_own_is_told_of_a_round_when_it_is_aggregated(api):
    seen, model = [], small_model()
    strategy = api.wrap(api.make(), on_round=[lambda *call: seen.append(call)] * 2)
    _, metrics = api.run(strategy, model, trained(model, 5), 7)
    assert seen == [(7, metrics)] * 2


def test_a_callback_can_neither_end_a_run_nor_change_it(api, warnings):
    def broken(number, metrics):
        metrics.clear()
        raise OSError("the tracker is down")

    seen = []
    strategy = api.wrap(make(api, START), on_round=[broken, lambda _, m: seen.append(m)])
    model, _ = run(api, strategy, START, descents(), 3)
    assert [metrics["drift-clients"] for metrics in seen] == [5] * 3
    np.testing.assert_array_equal(model[0], watched(api, descents(), 3)[0])
    assert sum("the tracker is down" in line for line in warnings()) == 1


def test_a_tracker_is_a_callback(api, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    seen = []
    with TensorBoard(tmp_path) as board:
        callbacks = [board, lambda number, metrics: seen.append((number, metrics["drift-mean"]))]
        run(api, api.wrap(make(api, START), on_round=callbacks), START, descents(), 2)
    drawn = events.EventAccumulator(str(tmp_path)).Reload().Scalars("drift-mean")
    np.testing.assert_allclose([(point.step, point.value) for point in drawn], seen, rtol=1e-6)


def test_the_folder_has_every_round_while_the_run_goes_on(api, tmp_path):
    told = []

    def look(number, metrics):
        store = store_of(tmp_path)
        told.append((store.rounds()[-1], metrics, store.is_finished(), damage.in_rounds(store)))

    strategy = api.wrap(make(api, START), out=tmp_path, on_round=look)
    model, _ = run(api, strategy, START, descents(), 3)
    for number, (row, metrics, finished, damaged) in enumerate(told, start=1):
        assert row == {"round": number, **metrics, "seconds": row["seconds"]}
        assert (finished, damaged) == (number == 3, None)
    store = store_of(tmp_path)
    assert store.rounds()[0] == {"round": 0, "server/loss": 3.0}
    assert (len(told), store.outcome()["status"]) == (3, "finished")
    np.testing.assert_array_equal(files.read_tensors(store.model_file)["0"], model[0])


def test_the_folder_holds_no_single_clients_value(api, tmp_path):
    model = small_model()
    clients = [trained(model, 1, seed=k, step=37.0 * 1.7**k)[0] for k in range(4)]
    losses = [client.metrics["train_loss"] for client in clients]
    own = {"each": losses, "round": 9, "auc": float("nan")}
    function = "fit_metrics_aggregation_fn" if api is FIT else "train_metrics_aggr_fn"
    api.run(api.wrap(api.make(**{function: lambda *_: own}), out=tmp_path), model, clients)

    (row,) = store_of(tmp_path).rounds()
    assert (row["round"], row["train/round"], "auc" in row) == (1, 9, False)
    texts = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    drifts, stored = reference(model, clients)[2], numbers_in(texts)
    found = [np.isclose(stored, value, rtol=1e-5).any() for value in (*drifts, *losses)]
    assert found == [False] * 8 and np.isclose(stored, drifts.mean(), rtol=1e-5).any()


@pytest.mark.parametrize("controller", CONTROLLERS)
@pytest.mark.parametrize("lr", [0.05, 9.0])
def test_a_dry_run_changes_nothing(controller, lr):
    api = FIT if controller == "auto" else MESSAGE
    plain, dry = [], []
    model, rounds = watched(api, descents(lr=lr, heard=plain), 6)
    options = {"controller": CONTROLLERS[controller](), "dry_run": True}
    same, told = watched(api, descents(lr=lr, heard=dry), 6, **options)
    assert (same.tobytes(), dry) == (model.tobytes(), plain)
    assert [{k: v for k, v in m.items() if "dry-run" not in k} for m in told] == rounds
    assert all("dry-run-lr-scale" in metrics for metrics in told)


@pytest.mark.parametrize(
    ("controller", "lr", "first"),
    [(DriftController(), 9.0, "discarded"), (DriftController.auto(), 0.05, "momentum")],
)
def test_a_dry_run_decides_as_the_controller_does_until_that_acts(api, controller, lr, first):
    real = watched(api, descents(lr=lr), 5, controller=controller)[1]
    dry = watched(api, descents(lr=lr), 5, controller=controller, dry_run=True)[1]
    acts = next(index for index, metrics in enumerate(real) if metrics[f"control-{first}"])
    for did, would in list(zip(real, dry, strict=False))[: acts + 1]:
        decided = {k.replace("dry-run", "control"): v for k, v in would.items() if "dry" in k}
        assert len(decided) >= 5 and decided == {key: did[key] for key in decided}


def test_a_policy_that_fails_in_a_dry_run_ends_nothing(api, warnings):
    model = {"w": np.ones(2)}
    controller = DriftController(lambda signal, last: Decision(lr_scale=1 / 0))
    strategy = api.wrap(api.make(), controller=controller, dry_run=True)
    assert api.run(strategy, model, [Client({"w": np.zeros(2)})] * 5)[0]["w"].tolist() == [0, 0]
    assert "ZeroDivisionError" in warnings()[0]
    json.dumps(strategy.state_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"dry_run": True}, "needs a controller"),
        ({"on_round": "x"}, "functions"),
        ({"out": ""}, "folder"),
    ],
)
def test_options_without_effect_are_refused(api, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        api.wrap(api.make(), **options)
