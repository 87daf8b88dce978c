"""Take a run's first step, on a few rows."""

import dataclasses

import numpy as np
import torch
from flwr.app import ConfigRecord, RecordDict

from unbitrium_flwr.app.checks.in_process import DirectSender, borrowed_process
from unbitrium_flwr.app.clients import Clients
from unbitrium_flwr.app.job import Job
from unbitrium_flwr.app.runs.strategy import RunStrategy
from unbitrium_flwr.app.transport.hosting import Assignment, HostedClients
from unbitrium_flwr.app.worker.clients import Letter, train_client
from unbitrium_flwr.app.worker.workplace import Workplace
from unbitrium_flwr.training.local import loop
from unbitrium_flwr.training.user_errors import UserCodeError, showing_users_line

_ROWS = 4


def take_one_step(job: Job, clients: Clients) -> None:
    """Build everything, train one client on one batch, and run the model as scoring does."""
    try:
        with showing_users_line(), borrowed_process():
            _take_one_step(job, clients)
    except (
        AssertionError,
        AttributeError,
        IndexError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        if job.host.device != "cpu" and "cuda" in str(error).lower():
            return  # The trial is on the CPU, and this code may be right on the workers' GPUs.
        if isinstance(error, ValueError):
            raise
        raise UserCodeError(
            f"a trial step of {job.settings.model} on {job.settings.dataset} failed: {error}"
        ) from error


def _take_one_step(job: Job, clients: Clients) -> None:
    place, hosted = Workplace(job, torch.device("cpu")), HostedClients(DirectSender(), job, clients)
    arrays = place.model.first_record(place.model.changing)
    strategy = RunStrategy(job, hosted.federation, untrained=[])
    if place.algorithm.app is None:
        config = ConfigRecord({"lr": job.settings.lr, "local-epochs": 1})
        for message in strategy.configure(1, arrays, config)[:1]:
            assignment = Assignment(message, None, RecordDict())
            letter = Letter.read(assignment.client, hosted.letter(1, assignment))
            train_client(place, dataclasses.replace(letter, rows=letter.rows[:_ROWS]))

    # The last class shows a model with too few outputs.
    labels = place.data.train_labels
    rows = np.array([0, labels.argmax() if labels.ndim == 1 else 0])
    model = place.load(arrays, training=False)
    loop.evaluate(model, place.task, place.examples(rows), _ROWS, hosted.scorer.wanted)
