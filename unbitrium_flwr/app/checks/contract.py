"""What every algorithm has to do, checked on a tiny federation."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from torch import nn

from unbitrium_flwr.app.checks import check_options
from unbitrium_flwr.app.checks.in_process import DirectSender, borrowed_process
from unbitrium_flwr.app.inputs import InputLoader
from unbitrium_flwr.app.job import Job
from unbitrium_flwr.app.runs.run import Run
from unbitrium_flwr.app.settings import Host, RunSettings
from unbitrium_flwr.app.transport.hosting import HostedClients
from unbitrium_flwr.results.store import RunStore

_ROUNDS = 4
_TINY = {
    "dataset": f"{__name__}:points",
    "model": f"{__name__}:network",
    "num-clients": 4,
    "fraction-train": 0.75,
    "mixture": "dirichlet:1",
    "local-epochs": 1,
    "batch-size": 8,
    "lr": 0.05,
}


def points(data_dir: str | None) -> Any:
    """Return three classes of points."""
    inputs = np.random.default_rng(0).normal(size=(120, 3))
    return (inputs[:96], inputs[:96].argmax(1)), (inputs[96:], inputs[96:].argmax(1))


def network(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Return a net with statistics and randomness, on which algorithms tend to go wrong."""
    hidden = [nn.Linear(input_shape[0], 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*hidden, nn.Linear(8, num_classes))


def check_algorithm(
    arm: Mapping[str, Any],
    *,
    like_fedavg: Mapping[str, Any] | None = None,
    code_dir: str | Path = ".",
) -> None:
    """Check that an algorithm trains, repeats bit for bit on any workers, and resumes exactly.

    It takes about a second, in this process.

    Parameters
    ----------
    arm
        Its settings, as in a study: `strategy`, `client`, `options`. Give `model` and `dataset`
        too if it needs particular ones.
    like_fedavg
        Settings, such as other `options`, under which it has to give FedAvg's model.
    code_dir
        Where to look for its module.

    Raises
    ------
    AssertionError
        With the promise that the algorithm broke.
    """
    host = Host.parse({"code-dir": str(Path(code_dir).absolute()), "device": "cpu"})
    settings = {**_TINY, **arm}
    with tempfile.TemporaryDirectory() as folder, borrowed_process():
        runner = _Runner(host, Path(folder))
        whole = runner.run("whole", settings)
        _expect(whole.outcome()["status"] == "finished", f"it stopped: {whole.outcome()['reason']}")
        losses = [row.get("loss", np.nan) for row in whole.rounds()]
        _expect(np.isfinite(losses).all(), "its model did not stay finite")
        _expect(len(set(losses)) > 1, "it never changed the model")
        _expect(
            _results(runner.run("apart", settings, workers=3)) == _results(whole),
            "it gave other results on other workers. Keep state in the strategy's attributes or "
            "in client.keep, and draw from the global generators or a seeded one",
        )
        runner.run("broken", settings, rounds=_ROUNDS // 2)
        resumed = runner.run("broken", settings, resume=True)
        _expect(_results(resumed) == _results(whole), "it gave other results after resuming")
        if like_fedavg is not None:
            reduced = {**settings, **like_fedavg}
            plain = {k: v for k, v in reduced.items() if k not in ("client", "options")}
            ours = _model(runner.run("reduced", reduced))
            theirs = _model(runner.run("fedavg", plain | {"strategy": "fedavg"}))
            for name, array in theirs.items():
                close = np.allclose(ours[name], array, rtol=1e-4, atol=1e-5)
                _expect(close, f"with {dict(like_fedavg)}, its {name} is not FedAvg's")


def _expect(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(f"The algorithm broke the contract: {otherwise}")


class _Runner:
    def __init__(self, host: Host, folder: Path) -> None:
        self._host, self._folder, self._loader = host, folder, InputLoader(host)

    def run(
        self,
        name: str,
        values: Mapping[str, Any],
        *,
        rounds: int = _ROUNDS,
        workers: int = 1,
        resume: bool = False,
    ) -> RunStore:
        settings = RunSettings.parse({**values, "num-server-rounds": rounds})
        check_options(settings, self._host)
        inputs, store = self._loader.load(settings), RunStore(self._folder / name)
        job = Job(settings=settings, host=self._host, data_fingerprint=inputs.fingerprints["data"])
        hosted = HostedClients(DirectSender(fresh=workers > 1), job, inputs.clients)
        hosted.lanes = workers
        run = Run(hosted, store, on_round=lambda row: None)
        if resume:
            _expect(run.resume(), "its state cannot be saved; the log says why")
        else:
            inputs.record_in(store, {})
        run.execute()
        return store


def _results(store: RunStore) -> Any:
    rounds = [{k: v for k, v in row.items() if k != "seconds"} for row in store.rounds()]
    return rounds, store.model_file.read_bytes()


def _model(store: RunStore) -> dict[str, Any]:
    return safetensors.numpy.load_file(store.model_file)
