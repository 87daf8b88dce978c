"""Client sampling that is a function of the seed and the round."""

import copy
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy

_ACTION = "unbitrium_partition"
_ANSWER_TIMEOUT_SECONDS = 600
_AVAILABLE = "min_available_nodes"
_STREAMS = {MessageType.TRAIN: 1, MessageType.EVALUATE: 2}


def sample_repeatably[FedAvgLike: FedAvg](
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
    seeded, partitions = copy.copy(strategy), _Partitions(nodes)
    for kind in _STREAMS:
        setattr(seeded, f"configure_{kind}", _SeededStep(seeded, kind, seed, partitions))
    return seeded


def configure_cohort(
    strategy: Strategy,
    server_round: int,
    arrays: ArrayRecord,
    config: ConfigRecord,
    grid: Grid,
    *,
    size: int,
    seed: int,
) -> list[Message]:
    """Return any strategy's training messages for a seeded cohort, whatever its own fractions.

    The grid must list its nodes in a stable order. The cohort is `sample_repeatably`'s.
    """
    kind = MessageType.TRAIN
    cohort = _draw(list(grid.get_node_ids()), size, seed, kind, server_round)
    view = _CohortGrid(grid, strategy, kind, lambda: cohort)
    return view.collect(lambda grid: strategy.configure_train(server_round, arrays, config, grid))


def population(grid: Grid) -> set[int]:
    """Return all connected nodes, also where a strategy is shown only its cohort."""
    return population(grid.whole) if isinstance(grid, _CohortGrid) else set(grid.get_node_ids())


def tell_partition(app: ClientApp) -> None:
    """Let a ClientApp tell `sample_repeatably` the `partition-id` in its node config."""

    @app.query(_ACTION)
    def answer(message: Message, context: Context) -> Message:
        place = {
            "partition-id": context.node_config["partition-id"],
            "num-partitions": context.node_config.get("num-partitions", 0),
        }
        return Message(RecordDict({"place": ConfigRecord(dict(place))}), reply_to=message)


class _Partitions:
    def __init__(self, nodes: Sequence[int] | None) -> None:
        self._given_nodes = nodes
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


def _draw(nodes: Sequence[int], size: int, seed: int, kind: str, server_round: int) -> list[int]:
    rng = np.random.default_rng([seed, _STREAMS[kind], server_round])
    return [nodes[index] for index in sorted(rng.choice(len(nodes), size, replace=False).tolist())]


@dataclass(eq=False)
class _SeededStep:
    """Stands in for one strategy's `configure_train` or `configure_evaluate`."""

    strategy: FedAvg
    kind: str
    seed: int
    partitions: _Partitions

    def __call__(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        strategy, kind = self.strategy, self.kind

        def draw() -> list[int]:
            minimum = getattr(strategy, f"min_{kind}_nodes")
            nodes = self.partitions.nodes(grid, max(minimum, strategy.min_available_nodes))
            size = max(int(len(nodes) * getattr(strategy, f"fraction_{kind}")), minimum)
            return _draw(nodes, size, self.seed, kind, server_round)

        own = getattr(type(strategy), f"configure_{kind}")
        # Within configure_cohort the cohort is drawn already.
        draws = (lambda: list(grid.get_node_ids())) if isinstance(grid, _CohortGrid) else draw
        view = _CohortGrid(grid, strategy, kind, draws)
        return view.collect(lambda grid: own(strategy, server_round, arrays, config, grid))


class _CohortGrid:
    """A Grid that lists only a cohort, and has FedAvg's sampling take all of it.

    The draw waits for the first look, since a subclass may set the round's fraction before that.
    """

    def __init__(
        self, whole: Grid, strategy: Strategy, kind: str, draw: Callable[[], list[int]]
    ) -> None:
        self.whole, self._strategy, self._kind, self._draw = whole, strategy, kind, draw
        self._cohort: list[int] | None = None
        self._undo = ExitStack()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def get_node_ids(self) -> list[int]:
        if self._cohort is None:
            self._cohort = self._draw()
            for strategy in _with_held(self._strategy):
                for name in vars(strategy).keys() & {f"min_{self._kind}_nodes", _AVAILABLE}:
                    self._undo.callback(setattr, strategy, name, getattr(strategy, name))
                    setattr(strategy, name, len(self._cohort))
        return list(self._cohort)

    def collect(self, configure: Callable[[Grid], Iterable[Message]]) -> list[Message]:
        """Return the messages in the cohort's order, since Flower shuffles them."""
        logger = logging.getLogger("flwr")

        def is_true(entry: logging.LogRecord) -> bool:  # Flower takes the cohort for all nodes
            return " nodes (out of " not in str(entry.msg)

        with self._undo:
            logger.addFilter(is_true)
            self._undo.callback(logger.removeFilter, is_true)
            messages = list(configure(cast(Grid, self)))
        places = {node: place for place, node in enumerate(self._cohort or ())}
        return sorted(messages, key=lambda m: places.get(m.metadata.dst_node_id, len(places)))


def _with_held(strategy: Strategy, outer: tuple[Strategy, ...] = ()) -> Iterator[Strategy]:
    yield strategy
    for held in list(vars(strategy).values()):
        if isinstance(held, Strategy) and held not in (*outer, strategy):
            yield from _with_held(held, (*outer, strategy))
