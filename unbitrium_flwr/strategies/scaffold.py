"""SCAFFOLD (Karimireddy et al., ICML 2020)."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from unbitrium_flwr.strategies.flower.records import view_array
from unbitrium_flwr.strategies.flower.sampling import population
from unbitrium_flwr.strategies.stepping import SteppingStrategy, combine, trained_names

CONTROL = "control"
ACCEPTED_ROUND = "scaffold-accepted-round"


class Scaffold(SteppingStrategy):
    """Correct client drift with control variates. Clients use `ScaffoldCorrection`.

    The model moves by `server_lr` times the mean update, weighted by examples as in FedAvg.
    The server's control variate is the plain mean of those of all clients, sampled or not.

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
        self._control = ArrayRecord()
        self._population = 0
        self._accepted_rounds: dict[int, int] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Add the control variate, and tell each client which of its replies was last used."""
        messages = list(super().configure_train(server_round, arrays, config, grid))
        if not self._control:
            zeros = {
                name: np.zeros_like(view_array(arrays[name])) for name in trained_names(arrays)
            }
            self._control = ArrayRecord({name: Array(zero) for name, zero in zeros.items()})
        self._grow_population(len({*population(grid), *self._accepted_rounds}))
        for message in messages:
            accepted = self._accepted_rounds.get(message.metadata.dst_node_id, 0)
            own_config = ConfigRecord({**config, ACCEPTED_ROUND: accepted})
            message.content = RecordDict(
                {**message.content, self.configrecord_key: own_config, CONTROL: self._control}
            )
        return messages

    def state(self) -> RecordDict:
        """Return what `restore` needs to continue."""
        progress: dict[str, Any] = {
            "population": self._population,
            "nodes": [str(node) for node in self._accepted_rounds],  # ids overflow an int64
            "rounds": list(self._accepted_rounds.values()),
        }
        return RecordDict({"scaffold-control": self._control, "scaffold": ConfigRecord(progress)})

    def restore(self, state: RecordDict) -> None:
        """Continue from the result of `state`."""
        progress = cast(dict[str, Any], state["scaffold"])
        self._control = state.array_records["scaffold-control"]
        self._population = progress["population"]
        nodes = map(int, progress["nodes"])
        self._accepted_rounds = dict(zip(nodes, progress["rounds"], strict=True))

    def _grow_population(self, population: int) -> None:
        """Count newcomers, whose control variates are zero, into the mean."""
        if population > self._population:
            shrink = self._population / population - 1
            self._control = ArrayRecord(
                {n: combine(c, [(shrink, c)], as_updates=False) for n, c in self._control.items()}
            )
            self._population = population

    def _fault(self, content: RecordDict) -> str | None:
        if content.get(CONTROL, {}).keys() != self._control.keys():
            return f"no whole {CONTROL!r} record; clients need ScaffoldCorrection"
        return super()._fault(content)

    def _step_factors(
        self, server_round: int, replies: Sequence[Message], shares: np.ndarray
    ) -> np.ndarray:
        changes = [cast(ArrayRecord, reply.content[CONTROL]) for reply in replies]
        share = 1 / self._population
        self._control = ArrayRecord(
            {
                name: combine(
                    start, [(share, change[name]) for change in changes], as_updates=False
                )
                for name, start in self._control.items()
            }
        )
        self._accepted_rounds |= {reply.metadata.src_node_id: server_round for reply in replies}
        return self.server_lr * shares
