"""SCAFFOLD (Karimireddy et al., ICML 2020).

The server's control variate c must stay the weighted mean of the clients' own, c_i, or the run
converges to the wrong model. The server holds only that mean and cannot take one c_i out of it,
so when a c_i is lost or outdated, all start again from zero.
"""

import json
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from unbitrium_flwr.strategies.flower.records import view_array
from unbitrium_flwr.strategies.flower.sampling import population
from unbitrium_flwr.strategies.weighted_updates import (
    WeightedUpdates,
    combine,
    logger,
    mismatch,
    trained_names,
)

CONTROL = "control"
ROUND = "scaffold-round"  # never repeats, as the server's round does in a second `start`
ACCEPTED_ROUND = "scaffold-accepted-round"
WEIGHT_RATIO = "scaffold-weight-ratio"
FIRST_RULE = "scaffold-first-rule"
LOST = "scaffold-state-lost"  # all that a reply's control record holds, if so

_STATE_VERSION = 2
_MAX_SILENCE = 10  # a client that misses rounds only as often as others gets here once in e^10


@dataclass
class _Client:
    """A client whose variate is part of the server's."""

    round: int  # of its last reply that was used
    counted: float  # the weight of its variate in the server's
    weight: float  # its latest weight, with which its next variate will count
    silence: float = 0.0


class Scaffold(WeightedUpdates):
    """Correct client drift with control variates. Clients use `ScaffoldCorrection`.

    The model moves by `server_lr` times the mean update. Updates and control variates are both
    weighted by examples, so the run converges to the optimum of FedAvg's objective.

    Parameters
    ----------
    server_lr : float
        The paper's global step size.
    **fedavg_options
        FedAvg's arguments.
    """

    def __init__(self, *, server_lr: float = 1.0, **fedavg_options: Any) -> None:
        if not 0 < server_lr < math.inf:
            raise ValueError(f"server_lr must be a finite number above 0, got {server_lr!r}")
        super().__init__(**fedavg_options)
        self.server_lr = server_lr
        self._control, self._total_weight = ArrayRecord(), 0.0
        self._clients: dict[int, _Client] = {}
        self._round = 0
        self._seen: set[int] = set()
        self._checksums: list[int] = []  # of the models stepped from, and last of the newest
        self._first_rule = False  # see `restore`

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Add the control variate, and tell each client which of its replies was last used."""
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._connected, self._sent = population(grid), _checksum(arrays)
        if reason := self._why_outdated():
            self._restart(reason)
        if not self._clients:
            self._control = _zeros(arrays)
        self._round += 1
        self._seen |= self._connected
        self._asked = {message.metadata.dst_node_id for message in messages}
        for message in messages:
            client = self._clients.get(message.metadata.dst_node_id, _Client(0, 1, 1))
            own = ConfigRecord(dict(message.content.config_records[self.configrecord_key]))
            own[ROUND], own[ACCEPTED_ROUND] = self._round, client.round
            own[WEIGHT_RATIO], own[FIRST_RULE] = client.counted / client.weight, self._first_rule
            message.content = RecordDict(
                {**message.content, self.configrecord_key: own, CONTROL: self._control}
            )
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Take the step, and update the control variate."""
        arrays, metrics = super().aggregate_train(server_round, replies)
        if arrays is not None:
            self._checksums[-1:] = self._sent, _checksum(arrays)
        return arrays, metrics

    def state(self) -> RecordDict:
        """Return what `restore` needs to continue."""
        progress = {
            "total-weight": self._total_weight,
            "clients": [[node, vars(client)] for node, client in self._clients.items()],
            "round": self._round,
            "seen": sorted(self._seen),
            "checksums": self._checksums,
            "first-rule": self._first_rule,
        }
        stored = ConfigRecord({"version": _STATE_VERSION, "json": json.dumps(progress)})
        return RecordDict({"scaffold-control": self._control, "scaffold": stored})

    def restore(self, state: RecordDict) -> None:
        """Continue from the result of `state`.

        A run that began at version 1 keeps that version's rule, in whose units its variates are:
        they count equally, and correct the weights after the optimizer's step.
        """
        stored = cast(dict[str, Any], state["scaffold"])
        if (version := stored.get("version", 1)) > _STATE_VERSION:
            raise ValueError(f"SCAFFOLD's state has version {version}; upgrade unbitrium-flwr")
        progress = json.loads(stored["json"]) if version > 1 else _from_version_1(stored)
        self._control = state.array_records["scaffold-control"]
        self._total_weight, self._round = progress["total-weight"], progress["round"]
        self._clients = {node: _Client(**fields) for node, fields in progress["clients"]}
        self._seen, self._checksums = set(progress["seen"]), progress["checksums"]
        self._first_rule = progress["first-rule"]

    def _why_outdated(self) -> str | None:
        if not self._clients:
            return None
        if self._sent in self._checksums and self._sent != self._checksums[-1]:
            return "the run went back to an earlier model"
        if self._clients.keys() - self._connected and self._connected - self._seen:
            return "a node left and a new one came"
        if any(client.silence >= _MAX_SILENCE for client in self._clients.values()):
            return "a node has stopped answering"
        return None

    def _restart(self, reason: str) -> None:
        logger.warning("SCAFFOLD starts its control variates again, since %s", reason)
        self._clients, self._total_weight = {}, 0.0

    def _fault(self, content: RecordDict) -> str | None:
        change = content.get(CONTROL)
        if isinstance(change, ArrayRecord) and LOST in change:
            return super()._fault(content)
        if not isinstance(change, ArrayRecord) or len(change) != len(self._control):
            return f"no whole {CONTROL!r} record; clients need ScaffoldCorrection"
        return super()._fault(content) or mismatch(change, self._control)

    def _step_factors(self, replies: Sequence[Message], shares: np.ndarray) -> np.ndarray:
        corrected = np.array([LOST not in reply.content[CONTROL] for reply in replies])
        if corrected.all():
            self._update_control(replies)
        else:
            self._restart("a client lost its context.state")
            if corrected.any():  # among corrected updates, nothing would balance its drift
                shares = shares * corrected / shares[corrected].sum()
        return self.server_lr * shares

    def _update_control(self, replies: Sequence[Message]) -> None:
        awaited = (self._clients.keys() - self._connected) | self._asked
        for node in awaited & self._clients.keys():
            self._clients[node].silence += len(replies) / len(awaited)
        changes = []
        for reply in replies:
            node = reply.metadata.src_node_id
            weight = 1 if self._first_rule else self._weight(reply.content)
            counted = self._clients[node].weight if node in self._clients else weight
            self._clients[node] = _Client(self._round, counted, weight)
            changes.append((counted, cast(ArrayRecord, reply.content[CONTROL])))

        # Nodes that have not trained yet have a variate of zero, and count as of average size.
        mean = math.fsum(client.counted for client in self._clients.values()) / len(self._clients)
        total = mean * len(self._connected | self._clients.keys())
        kept, self._total_weight = self._total_weight / total, total
        self._control = ArrayRecord(
            {
                name: combine(old, kept, [(weight / total, new[name]) for weight, new in changes])
                for name, old in self._control.items()
            }
        )


def _zeros(model: ArrayRecord) -> ArrayRecord:
    """Return a control variate of zero. Half precision would lose its small changes."""
    views = {name: view_array(model[name]) for name in trained_names(model)}
    return ArrayRecord(
        {n: Array(np.zeros(v.shape, np.result_type(v, np.float32))) for n, v in views.items()}
    )


def _checksum(model: ArrayRecord) -> int:
    checksum = 0
    for name in sorted(model):
        checksum = zlib.crc32(model[name].data, checksum)
    return checksum


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    rounds = dict(zip(map(int, stored["nodes"]), stored["rounds"], strict=True))
    return {
        "total-weight": stored["population"],
        "clients": [[node, vars(_Client(number, 1, 1))] for node, number in rounds.items()],
        "round": max(rounds.values(), default=0),
        "seen": list(rounds),
        "checksums": [],
        "first-rule": bool(rounds),
    }
