"""FedDyn (Acar et al., ICLR 2021): a dynamic regulariser aligns the clients' optima.

As in the paper, clients count equally, whatever their sizes.
"""

from typing import TYPE_CHECKING, Any

from unbitrium_flwr.algorithms import ClientRule, ServerRound, ServerRule
from unbitrium_flwr.algorithms.ranges import within
from unbitrium_flwr.algorithms.server_rule import Weights

if TYPE_CHECKING:
    from unbitrium_flwr.training.local.loop import Client


class Server(ServerRule):
    def __init__(self, alpha: float = 0.01) -> None:
        super().__init__()
        self.alpha = within("alpha", alpha, zero=False)
        self.h: dict[str, Any] = {}

    def step(self, round: ServerRound) -> Weights:
        new = {}
        for name, start in round.start.items():
            moves = sum(model[name] - start for model in round.models)
            self.h[name] = self.h.get(name, 0) - self.alpha / round.num_clients * moves
            new[name] = start + moves / len(round.models) - self.h[name] / self.alpha
        return new


class Rule(ClientRule):
    """Minimise L(w) - <g, w> + alpha/2 * ||w - w_global||^2; g is L's last local gradient."""

    def __init__(self, alpha: float = 0.01) -> None:
        self.alpha = alpha

    def begin(self, client: Client) -> None:
        self.g = client.kept("g") or {name: 0 * start for name, start in client.start.items()}
        self.constant = {name: g + self.alpha * client.start[name] for name, g in self.g.items()}

    def before_step(self, client: Client) -> None:
        client.add_to_gradients(client.weights, self.alpha)
        client.add_to_gradients(self.constant, -1)

    def end(self, client: Client) -> None:
        moves = {name: weight - client.start[name] for name, weight in client.weights.items()}
        client.keep("g", {name: g - self.alpha * moves[name] for name, g in self.g.items()})
