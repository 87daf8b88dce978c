"""Write each round's metrics to TensorBoard, Weights & Biases or MLflow.

A tracker is a `callback(round_number, metrics)`. Making one imports its own library, and no torch.
"""

import atexit
import os
import re
import time
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Self

from unbitrium_flwr._extras import needs_extra

__all__ = ["MLflow", "TensorBoard", "WandB"]


class Tracker:
    """Sends the numbers among a round's metrics. It closes itself when the process ends."""

    run_id: str | None = None  # With which the service can be asked to go on with this run.

    def __init__(self) -> None:
        self._closed = False
        atexit.register(self.close)

    def __call__(self, round_number: int, metrics: Mapping[str, Any]) -> None:
        """Send one round."""
        self._send(round_number, {k: float(v) for k, v in metrics.items() if isinstance(v, Real)})

    def close(self) -> None:
        """Send what is left, and mark the run as ended."""
        if not self._closed:
            self._closed = True
            atexit.unregister(self.close)
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, round_number: int, numbers: dict[str, float]) -> None:
        raise NotImplementedError

    def _end(self) -> None:
        raise NotImplementedError


class TensorBoard(Tracker):
    """Writes scalars into `folder`, for `tensorboard --logdir`."""

    def __init__(self, folder: str | Path) -> None:
        with needs_extra("The TensorBoard tracker", "tensorboard"):
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        self._writer = EventFileWriter(str(Path(folder).expanduser()))
        self.run_id = Path(folder).name
        super().__init__()

    def _send(self, round_number: int, numbers: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=round_number)
        for name, number in numbers.items():
            event.summary.value.add(tag=name, simple_value=number)
        self._writer.add_event(event)
        self._writer.flush()

    def _end(self) -> None:
        self._writer.close()


class WandB(Tracker):
    """Logs to a run of its own, beside any other. `options` are those of `wandb.init`."""

    def __init__(self, **options: Any) -> None:
        with needs_extra("The W&B tracker", "wandb"):
            import wandb
        self._run = wandb.init(**{"reinit": "create_new", **options})
        self.run_id = self._run.id
        super().__init__()

    def _send(self, round_number: int, numbers: dict[str, float]) -> None:
        self._run.log(numbers, step=round_number, commit=True)

    def _end(self) -> None:
        self._run.finish()


class MLflow(Tracker):
    """Logs to a run of its own, beside any other.

    Parameters
    ----------
    experiment
        The experiment's name. It is made if there is none.
    name, params
        The new run's name and parameters.
    run_id
        A run to go on with, in place of a new one.
    tracking_uri
        By default MLflow's own choice, such as `MLFLOW_TRACKING_URI`.
    """

    def __init__(
        self,
        experiment: str = "unbitrium-flwr",
        *,
        name: str | None = None,
        params: Mapping[str, Any] | None = None,
        run_id: str | None = None,
        tracking_uri: str | None = None,
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        with needs_extra("The MLflow tracker", "mlflow"):
            from mlflow import MlflowClient
            from mlflow.entities import Param
        self._client = client = MlflowClient(tracking_uri)
        if run_id is None:
            found = client.get_experiment_by_name(experiment)
            number = found.experiment_id if found else client.create_experiment(experiment)
            run_id = client.create_run(number, run_name=name).info.run_id
            pairs = [Param(_for_mlflow(key), str(value)) for key, value in (params or {}).items()]
            client.log_batch(run_id, params=pairs)
        else:
            client.update_run(run_id, status="RUNNING")
        self.run_id: str = run_id
        super().__init__()

    def _send(self, round_number: int, numbers: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        metrics = [Metric(_for_mlflow(k), v, now, round_number) for k, v in numbers.items()]
        self._client.log_batch(self.run_id, metrics=metrics)

    def _end(self) -> None:
        self._client.set_terminated(self.run_id)


def _for_mlflow(name: str) -> str:
    """MLflow refuses a whole round for one character outside these."""
    return re.sub(r"[^\w./ -]", "_", name)
