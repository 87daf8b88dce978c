"""Client sampling that is a function of the seed and the round."""

import copy
import time
from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

_ACTION = "unbitrium_partition"
_ANSWER_TIMEOUT_SECONDS = 600
_STREAMS = {MessageType.TRAIN: 1, MessageType.EVALUATE: 2}

FedAvgLike = TypeVar("FedAvgLike", bound=FedAvg)


def sample_repeatably(
    strategy: FedAvgLike, seed: int, *, nodes: Sequence[int] | None = None
) -> FedAvgLike:
    """Return a copy of the strategy that picks the same partitions in every run.

    Flower's node ids are random, so each node is asked once for its `partition-id`.
    Call `tell_partition` on the ClientApp to make it answer.

    Parameters
    ----------
    strategy
        FedAvg or any subclass. Its fractions and minimums keep their meaning.
    seed
        Decides the cohorts, together with the round.
    nodes
        The node ids in a stable order, if you know one. Then no node is asked.
    """
    if not isinstance(strategy, FedAvg):
        raise TypeError(
            f"{type(strategy).__name__} is not a FedAvg of flwr.serverapp.strategy; "
            "if it is a wrapper, pass the strategy inside it"
        )
    if seed < 0:
        raise ValueError(f"seed must be 0 or more, got {seed}")
    kind = type(strategy)
    # The sampler goes just above FedAvg, so a subclass still adds to the messages.
    bases = (_SeededFedAvg,) if kind is FedAvg else (kind, _SeededFedAvg)
    seeded = copy.copy(strategy)
    if not isinstance(seeded, _SeededFedAvg):
        seeded.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    cast(_SeededFedAvg, seeded).cohorts = _Cohorts(seed, nodes)
    return seeded


def tell_partition(app: ClientApp) -> None:
    """Let a ClientApp tell `sample_repeatably` the `partition-id` in its node config."""

    @app.query(_ACTION)
    def answer(message: Message, context: Context) -> Message:
        place = {
            "partition-id": context.node_config["partition-id"],
            "num-partitions": context.node_config.get("num-partitions", 0),
        }
        return Message(RecordDict({"place": ConfigRecord(dict(place))}), reply_to=message)


class _Cohorts:
    def __init__(self, seed: int, nodes: Sequence[int] | None) -> None:
        self._seed, self._given_nodes = seed, nodes
        self._partitions: dict[int, int] = {}
        self._expected = 0

    def nodes(self, grid: Grid, at_least: int) -> Sequence[int]:
        """Return the connected nodes by partition. The first call waits for all of them."""
        if self._given_nodes is not None:
            return self._given_nodes
        while True:
            connected = list(grid.get_node_ids())
            self._ask(grid, [node for node in connected if node not in self._partitions])
            if len(connected) >= at_least and len(self._partitions) >= self._expected:
                return sorted(connected, key=self._partitions.__getitem__)
            time.sleep(0.1)

    def _ask(self, grid: Grid, nodes: list[int]) -> None:
        if not nodes:
            return
        questions = [Message(RecordDict(), node, f"query.{_ACTION}") for node in nodes]
        reason = "it timed out"
        for reply in grid.send_and_receive(questions, timeout=_ANSWER_TIMEOUT_SECONDS):
            if reply.has_error():
                reason = str(reply.error.reason)
                continue
            place = cast(dict[str, int], reply.content["place"])
            self._partitions[reply.metadata.src_node_id] = place["partition-id"]
            self._expected = max(self._expected, place["num-partitions"])
        if not self._partitions.keys() >= set(nodes):
            raise RuntimeError(
                "A node did not tell its partition-id. Call tell_partition(app) on the ClientApp, "
                f"and give each SuperNode a partition-id. The cause: {reason}"
            )

    def draw(self, nodes: Sequence[int], size: int, server_round: int, stream: int) -> list[int]:
        rng = np.random.default_rng([self._seed, stream, server_round])
        return [nodes[index] for index in np.sort(rng.choice(len(nodes), size, replace=False))]


class _SeededFedAvg(FedAvg):
    cohorts: _Cohorts

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        quota = (self.fraction_train, self.min_train_nodes)
        return self._address(MessageType.TRAIN, quota, server_round, arrays, config, grid)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        quota = (self.fraction_evaluate, self.min_evaluate_nodes)
        return self._address(MessageType.EVALUATE, quota, server_round, arrays, config, grid)

    def _address(
        self,
        kind: str,
        quota: tuple[float, int],
        server_round: int,
        arrays: ArrayRecord,
        config: ConfigRecord,
        grid: Grid,
    ) -> list[Message]:
        fraction, minimum = quota
        if not fraction:
            return []
        nodes = self.cohorts.nodes(grid, max(minimum, self.min_available_nodes))
        size = max(int(len(nodes) * fraction), minimum)
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        cohort = self.cohorts.draw(nodes, size, server_round, _STREAMS[kind])
        return [Message(content, node, kind) for node in cohort]
