"""A round's replies as both of Flower's APIs present them, and the way to the inner strategy."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from unbitrium_flwr.strategies.screening import Model, Reply

Metrics = dict[str, Any]


class Handed(NamedTuple):
    """A reply as one of Flower's own strategies gets it."""

    like: Reply  # lends its envelope
    model: Model
    weight: float
    metrics: Mapping[str, Any]
    stands_for: Sequence[Reply] = ()  # whose metrics count if this one is used


class Inbox(Protocol):
    """One round's training replies."""

    replies: list[Reply]
    errors: list[str]

    def client_metrics(self, replies: Sequence[Reply]) -> Metrics | None:
        """Aggregate the clients' metrics as the inner FedAvg would; None if it skips the round."""

    def pass_on(self, server_round: int, replies: Sequence[Reply]) -> tuple[Model | None, Metrics]:
        """Have the inner strategy aggregate the replies as they came."""

    def delegate(self, server_round: int, handed: Iterable[Handed]) -> tuple[Model | None, Metrics]:
        """Have the inner strategy aggregate these in place of the replies."""
