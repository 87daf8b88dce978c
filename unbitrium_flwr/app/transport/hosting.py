"""A run's clients, hosted on whichever SuperNodes there are."""

import heapq
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict

from unbitrium_flwr.app.clients import Clients
from unbitrium_flwr.app.job import EVALUATION_BATCH, Job
from unbitrium_flwr.app.transport.bundles import nest, unnest
from unbitrium_flwr.app.transport.dispatcher import Dispatcher

_MAX_BUNDLE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Assignment:
    """A strategy's message to a client, with the epochs it has time for and its stored state."""

    message: Message
    epochs: int
    state: RecordDict

    @property
    def client(self) -> int:
        """The client's index, which strategies see as its node id."""
        return self.message.metadata.dst_node_id


@dataclass(eq=False)
class HostedClients:
    """Trains and evaluates in `lanes` messages at a time. No result depends on that number."""

    dispatcher: Dispatcher
    job: Job
    clients: Clients
    test_size: int
    lanes: int = 1

    def get_node_ids(self) -> range:
        """Return the clients. It is all that our strategies ask of a Grid."""
        return range(len(self.clients.rows))

    def start_training(
        self, assignments: Sequence[Assignment], model_bytes: int
    ) -> list[Future[RecordDict]]:
        """Send the assignments in bundles of about equal work."""
        count = max(self.lanes, math.ceil(len(assignments) * model_bytes / _MAX_BUNDLE_BYTES))
        bundles = [{"run": self.job.content} for _ in assignments[:count]]
        loads = [(0, index) for index in range(len(bundles))]
        for assignment in sorted(assignments, key=self._work, reverse=True):
            load, index = loads[0]
            heapq.heapreplace(loads, (load + self._work(assignment), index))
            bundles[index][str(assignment.client)] = self._letter(assignment)
        return [self.dispatcher.send(MessageType.TRAIN, nest(parts)) for parts in bundles]

    def finish_training(
        self, assignments: Sequence[Assignment], bundles: Sequence[Future[RecordDict]]
    ) -> tuple[list[Message], dict[int, RecordDict]]:
        """Wait for the replies. Return them, and the states of the clients that keep one."""
        answers = {
            int(client): unnest(answer)
            for bundle in bundles
            for client, answer in unnest(bundle.result()).items()
        }
        replies = [Message(answers[a.client]["content"], reply_to=a.message) for a in assignments]
        return replies, {c: parts["state"] for c, parts in answers.items() if "state" in parts}

    def start_evaluation(self, arrays: ArrayRecord) -> list[Future[RecordDict]]:
        """Send the model out to be scored on the whole test split."""
        span = EVALUATION_BATCH * math.ceil(self.test_size / EVALUATION_BATCH / self.lanes)
        parts = (
            ConfigRecord({"start": start, "stop": min(start + span, self.test_size)})
            for start in range(0, self.test_size, span)
        )
        return [
            self.dispatcher.send(
                MessageType.EVALUATE, RecordDict({**self.job.content, "arrays": arrays, "part": p})
            )
            for p in parts
        ]

    def finish_evaluation(self, parts: Sequence[Future[RecordDict]]) -> Mapping[str, float]:
        """Wait for the accuracy and the mean loss."""
        scores = [part.result().metric_records["metrics"] for part in parts]
        losses = [loss for score in scores for loss in cast(list[float], score["losses"])]
        correct = sum(cast(int, score["correct"]) for score in scores)
        return {"accuracy": correct / self.test_size, "loss": sum(losses) / self.test_size}

    def _work(self, assignment: Assignment) -> int:
        return len(self.clients.rows[assignment.client]) * assignment.epochs + 1

    def _letter(self, assignment: Assignment) -> RecordDict:
        rows = np.asarray(self.clients.rows[assignment.client])
        about = RecordDict(
            {
                "data": ArrayRecord({"rows": Array(rows)}),
                "limits": ConfigRecord({"epochs": assignment.epochs}),
            }
        )
        return nest(
            {"content": assignment.message.content, "client": about, "state": assignment.state}
        )
