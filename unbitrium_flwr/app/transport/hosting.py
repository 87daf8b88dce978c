"""A run's clients, hosted on whichever SuperNodes there are."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict

from unbitrium_flwr.app.clients import Clients
from unbitrium_flwr.app.job import Job
from unbitrium_flwr.app.runs.federation import Federation
from unbitrium_flwr.app.runs.scoring import Scorer
from unbitrium_flwr.app.transport.bundles import nest, unnest
from unbitrium_flwr.strategies.flower.records import view_array

_MAX_BUNDLE_BYTES = 64 * 2**20
_MOST_BLOCKS = 16


class Sender(Protocol):
    """What takes a message to some worker."""

    def send(self, message_type: str, content: RecordDict) -> Future[RecordDict]: ...


@dataclass(frozen=True)
class Assignment:
    """A strategy's message to a client, with a straggler's epochs and the client's state."""

    message: Message
    epochs: int | None
    state: RecordDict

    @property
    def client(self) -> int:
        """The client's index, which strategies see as its node id."""
        return self.message.metadata.dst_node_id


class HostedClients:
    """Trains and evaluates in `lanes` messages at a time. No result depends on that number."""

    def __init__(self, dispatcher: Sender, job: Job, clients: Clients) -> None:
        self.dispatcher, self.job, self.lanes = dispatcher, job, 1
        self.federation = Federation.of(clients, job.settings)
        self.scorer = Scorer(job, clients, self.federation.validation)

    def start_training(
        self, server_round: int, assignments: Sequence[Assignment], model_bytes: int
    ) -> list[Future[RecordDict]]:
        """Send the assignments in bundles of about equal work."""
        count = max(self.lanes, math.ceil(len(assignments) * model_bytes / _MAX_BUNDLE_BYTES))
        bundles = [{"run": self.job.content} for _ in assignments[:count]]
        loads = [(0, index) for index in range(len(bundles))]
        for assignment in sorted(assignments, key=self._work, reverse=True):
            load, index = loads[0]
            heapq.heapreplace(loads, (load + self._work(assignment), index))
            bundles[index][str(assignment.client)] = self.letter(server_round, assignment)
        return [self.dispatcher.send(MessageType.TRAIN, nest(parts)) for parts in bundles]

    def finish_training(
        self, assignments: Sequence[Assignment], bundles: Sequence[Future[RecordDict]]
    ) -> tuple[list[Message], dict[int, RecordDict], Mapping[str, int]]:
        """Wait for the replies. Return them, the clients' new states, and their total work."""
        answers = {
            int(client): unnest(answer)
            for bundle in bundles
            for client, answer in unnest(bundle.result()).items()
        }
        replies = [Message(answers[a.client]["content"], reply_to=a.message) for a in assignments]
        states = {client: parts["state"] for client, parts in answers.items() if "state" in parts}
        work: Counter[str] = Counter()
        for parts in answers.values():
            work.update(dict(parts["client"]["work"]) if "client" in parts else {})
        return replies, states, work

    def start_evaluation(self, arrays: ArrayRecord) -> list[Future[RecordDict]]:
        """Send the model out to be scored, in blocks that do not depend on the workers."""
        batch, blocks = self.scorer.batch_size, []
        for split, size in self.scorer.sizes.items():
            span = batch * max(1, math.ceil(size / batch / _MOST_BLOCKS))
            blocks += [f"{split} {at} {min(at + span, size)}" for at in range(0, size, span)]
        content = {**self.job.content, "arrays": arrays}
        if len(self.federation.validation):
            content["validation"] = ArrayRecord({"rows": Array(self.federation.validation)})
        parts = (
            {"blocks": blocks[lane :: self.lanes], "batch": batch, "wanted": self.scorer.wanted}
            for lane in range(min(self.lanes, len(blocks)))
        )
        return [
            self.dispatcher.send(
                MessageType.EVALUATE, RecordDict({**content, "part": ConfigRecord(cast(Any, part))})
            )
            for part in parts
        ]

    def finish_evaluation(self, parts: Sequence[Future[RecordDict]]) -> Mapping[str, float]:
        """Wait for the scores."""
        blocks = {name: block for part in parts for name, block in part.result().items()}
        pieces: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for name in sorted(blocks, key=lambda name: int(name.split()[1])):
            for what, array in cast(ArrayRecord, blocks[name]).items():
                pieces[name.split()[0]][what].append(view_array(array))
        return self.scorer.scores(
            {
                split: {what: np.concatenate(arrays) for what, arrays in found.items()}
                for split, found in pieces.items()
            }
        )

    def letter(self, server_round: int, assignment: Assignment) -> RecordDict:
        """Return all that a worker needs to be this client."""
        rows = np.asarray(self.federation.rows_in(server_round, assignment.client))
        place = ConfigRecord({"round": server_round, "clients": len(self.federation.rows)})
        if assignment.epochs is not None:
            place["most-epochs"] = assignment.epochs
        about = RecordDict({"data": ArrayRecord({"rows": Array(rows)}), "place": place})
        return nest(
            {"content": assignment.message.content, "client": about, "state": assignment.state}
        )

    def _work(self, assignment: Assignment) -> int:
        epochs = assignment.epochs or self.federation.epochs
        return len(self.federation.rows[assignment.client]) * epochs + 1
