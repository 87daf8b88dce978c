"""A run that is cut off, and started again with the same folder, ends as an unbroken one."""

import errno
import inspect
import itertools
import json
import random

import numpy as np
import pytest
from flwr.app import ArrayRecord

from tests.strategies.harness import small_model, trained
from tests.strategies.loops import FIT, MESSAGE, Grid, PowerCut, descents, make, message_app, run
from tests.strategies.test_live import START, store_of
from unbitrium_flwr import DriftController
from unbitrium_flwr.results import damage, files
from unbitrium_flwr.results.manifest import Manifest

AUTO = {"controller": DriftController.auto()}
SETUPS = {
    "auto": ("FedAvg", {}, AUTO, 0.05),
    "dry run": ("FedAvg", {}, {**AUTO, "dry_run": True, "normalize_rounds": True}, 0.05),
    "rescue": ("FedAvg", {}, {"controller": DriftController()}, 9.0),
    "early stop": ("FedAvg", {}, {}, 30.0),
    "FedAdam": ("FedAdam", {}, {}, 0.05),
    "FedAvgM": ("FedAvgM", {"server_momentum": 0.5}, {}, 0.05),
}


def cut_at(count):
    """Cut the power when the clients have been sent so many messages."""
    sent = itertools.count()

    def before(index, message):
        if next(sent) == count:
            raise PowerCut

    return before


def go(api, out, setup="auto", rounds=6, start=START, told=None, **cut):
    name, settings, options, lr = SETUPS[setup]
    callback = None if told is None else lambda number, _: told.append(number)
    strategy = api.wrap(make(api, start, name, **settings), out=out, on_round=callback, **options)
    return run(api, strategy, start, descents(3, lr), rounds, **cut)


def stored(out):
    store = store_of(out)
    assert damage.in_rounds(store) is damage.in_model(store) is None
    rows = [{key: v for key, v in row.items() if key != "seconds"} for row in store.rounds()]
    return rows, store.model_file.read_bytes(), store.outcome()["status"]


def contents(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_that_is_cut_off_again_and_again_ends_as_an_unbroken_one(api, setup, tmp_path):
    whole, broken, told = tmp_path / "whole", tmp_path / "broken", []
    model, result = go(api, whole, setup)
    for count in (1, 4, 4, 7):  # in training and in evaluation; each has three messages
        with pytest.raises(PowerCut):
            go(api, broken, setup, told=told, before=cut_at(count))
    resumed, resumed_result = go(api, broken, setup, told=told)

    assert resumed[0].tobytes() == model[0].tobytes()
    assert stored(broken) == stored(whole)
    assert told == [row["round"] for row in stored(whole)[0][1:]]
    if api is MESSAGE:
        assert vars(resumed_result) | {"arrays": None} == vars(result) | {"arrays": None}
    else:
        assert resumed_result.losses_centralized == result.losses_centralized


def test_a_disk_that_fills_at_any_write_costs_nothing(tmp_path, monkeypatch):
    go(MESSAGE, tmp_path / "whole", rounds=2)
    write = files.write_durably
    for full_at in itertools.count():
        out, writes = tmp_path / str(full_at), itertools.count()

        def filling(path, content, mode, writes=writes, full_at=full_at):
            if next(writes) < full_at:
                return write(path, content, mode)
            write(path, content[: len(content) // 2], mode)
            raise OSError(errno.ENOSPC, "No space left on device", str(path))

        with monkeypatch.context() as patch:
            patch.setattr(files, "write_durably", filling)
            try:
                go(MESSAGE, out, rounds=2)
                break
            except OSError:
                pass
        go(MESSAGE, out, rounds=2)
        assert stored(out) == stored(tmp_path / "whole")
    assert full_at >= 9


def test_a_finished_run_asks_no_client_again_and_can_be_extended(api, tmp_path):
    model, _ = go(api, tmp_path / "short", rounds=3)
    again, _ = go(api, tmp_path / "short", rounds=3, before=cut_at(0))
    np.testing.assert_array_equal(again, model)
    with pytest.raises(ValueError, match="it has 3 rounds, not 2"):
        go(api, tmp_path / "short", rounds=2)
    go(api, tmp_path / "short")
    go(api, tmp_path / "long")
    assert stored(tmp_path / "short") == stored(tmp_path / "long")


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"start": [np.full(6, 2.0)]}, "other initial weights.*initial-model.safetensors"),
        ({"start": [np.full(7, 3.0)]}, "other names or shapes"),
        ({"setup": "FedAdam"}, "the strategy FedAvg, not FedAdam"),
    ],
)
def test_another_runs_folder_is_refused_and_left_as_it_is(api, change, text, tmp_path):
    go(api, tmp_path, rounds=1)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=text):
        go(api, tmp_path, **change)
    assert contents(tmp_path) == before
    initial = files.read_tensors(store_of(tmp_path).folder / "initial-model.safetensors")
    go(api, tmp_path, rounds=2, start=list(initial.values()))


def test_a_studys_folder_and_a_damaged_one_are_refused(tmp_path):
    Manifest("study", "fedavg", []).write(tmp_path)
    with pytest.raises(ValueError, match="holds a study"):
        go(MESSAGE, tmp_path)
    go(MESSAGE, out := tmp_path / "live", rounds=3)
    store = store_of(out)
    for path, text in (
        (store.rounds_file, "rounds are missing"),
        (store.checkpoint_file, "damaged"),
    ):
        path.write_bytes(path.read_bytes()[:60])
        before = contents(out)
        with pytest.raises(ValueError, match=text):
            go(MESSAGE, out)
        assert contents(out) == before


def test_of_two_runs_in_one_folder_only_one_goes_on(api, tmp_path):
    model = small_model()
    first, second = (api.wrap(api.make(), out=tmp_path) for _ in range(2))
    aggregations = [api.prepare(one, model, trained(model, 2)) for one in (first, second)]
    aggregations[0]()
    with pytest.raises(RuntimeError, match="Another run is writing"):
        aggregations[1]()
    assert len(store_of(tmp_path).rounds()) == 1


def test_a_loop_of_ones_own_resumes_even_if_it_skips_empty_rounds(api, tmp_path):
    start = small_model()
    first, _ = api.run(api.wrap(api.make(), out=tmp_path), start, trained(start, 2))
    strategy = api.wrap(api.make(), out=tmp_path)
    api.prepare(strategy, start, [])
    _, metrics = api.run(strategy, start, trained(first, 2, step=0), 2)
    assert metrics["drift-mean"] == 0


def test_rounds_in_which_no_client_ever_worked_are_not_resumed(api, tmp_path):
    with pytest.raises(RuntimeError, match="Every client failed"):
        go(api, tmp_path / "mended", rounds=2, before=lambda *_: 1 / 0)
    for name in ("mended", "whole"):
        go(api, tmp_path / name, rounds=2)
    assert stored(tmp_path / "mended") == stored(tmp_path / "whole")


def test_a_seeded_app_samples_the_same_clients_after_a_restart(tmp_path):
    def attempt(out, **cut):
        grid = Grid(list(map(message_app, descents(9))), **cut)
        strategy = MESSAGE.wrap(MESSAGE.make(fraction_train=0.3, fraction_evaluate=0.2), out=out)
        random.seed(0)
        try:
            strategy.start(grid, ArrayRecord(START), 4)
        finally:
            random.seed()

    attempt(tmp_path / "whole")
    with pytest.raises(PowerCut):
        attempt(tmp_path / "broken", before=cut_at(7))
    attempt(tmp_path / "broken")
    assert stored(tmp_path / "broken") == stored(tmp_path / "whole")


def test_a_state_that_cannot_be_saved_is_told_early_and_never_guessed(tmp_path, warnings):
    class Keeping(MESSAGE.flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            self.last = iter(())
            return super().aggregate_train(server_round, replies)

    def attempt():
        run(MESSAGE, MESSAGE.wrap(Keeping(), out=tmp_path), START, descents(), 1)

    attempt()
    assert "cannot resume" in warnings()[0] and "Keeping.last" in warnings()[0]
    with pytest.raises(ValueError, match="cannot resume"):
        attempt()


def test_a_run_resumes_with_the_defaults_that_it_began_with(tmp_path):
    go(FIT, tmp_path, rounds=1)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["defaults"]["min-clients"] = 3
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    go(FIT, tmp_path, rounds=2)
    assert ["drift-max" in row for row in store_of(tmp_path).rounds()] == [False, False, True]


@pytest.mark.skipif(
    "should_stop" not in inspect.signature(MESSAGE.flower.Strategy.start).parameters,
    reason="this Flower has no should_stop",
)
def test_should_stop_ends_a_run_but_never_before_the_stored_rounds_do(tmp_path):
    def attempt(last):
        asked, strategy = [], MESSAGE.wrap(MESSAGE.make(), out=tmp_path)
        result = strategy.start(
            Grid(list(map(message_app, descents()))),
            ArrayRecord(START),
            9,
            should_stop=lambda number, _: asked.append(number) or number >= last,
        )
        return result.arrays["0"].numpy().tolist(), asked, stored(tmp_path)

    model, asked, (rows, _, status) = first = attempt(3)
    assert (asked, len(rows), status) == ([1, 2, 3], 3, "finished") and model != START[0].tolist()
    assert attempt(3) == attempt(1) == first
