"""Work a run's messages off in this process, without Flower's servers."""

import copy
import random
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import numpy as np
import torch
from flwr.app import Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from unbitrium_flwr.app import client_app
from unbitrium_flwr.app.worker.workplace import forget_models


class DirectSender:
    """Calls the ClientApp at once. With `fresh`, each message meets a worker that is new."""

    def __init__(self, *, fresh: bool = False) -> None:
        self._fresh = fresh

    def send(self, message_type: str, content: RecordDict) -> Future[RecordDict]:
        """Return the reply's content."""
        if self._fresh:
            forget_models()
        message = Message(copy.deepcopy(content), 1, message_type)
        future: Future[RecordDict] = Future()
        future.set_result(client_app.app(message, Context(1, 1, {}, RecordDict(), {})).content)
        return future


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Let this process build messages and train, and leave its generators as they were."""
    # Flower builds a Message only inside a run, and has no public way to stand in for one.
    names = ("_task_id", "_run_id", "_node_id")
    identity = {name: vars(TaskIdentity)[name] for name in names}
    python, numpy, threads = random.getstate(), np.random.get_state(), torch.get_num_threads()  # noqa: NPY002
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    try:
        with torch.random.fork_rng(devices=[]):
            torch.set_num_threads(1)
            yield
    finally:
        for name, value in identity.items():
            setattr(TaskIdentity, name, value)
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        torch.set_num_threads(threads)
        forget_models()
