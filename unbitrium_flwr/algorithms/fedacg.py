"""FedACG (Kim et al., 2022): clients start from, and stay near, a look-ahead model."""

from typing import TYPE_CHECKING

from unbitrium_flwr import training
from unbitrium_flwr.algorithms import ClientRule, ServerRound, ServerRule
from unbitrium_flwr.algorithms.ranges import within
from unbitrium_flwr.algorithms.server_rule import Weights

if TYPE_CHECKING:
    from unbitrium_flwr.training.local.loop import Client


class Server(ServerRule):
    """The paper's m <- momentum * m + mean update and w <- w + m make w the clients' average."""

    def __init__(self, server_momentum: float = 0.85) -> None:
        super().__init__()
        self.momentum = within("server-momentum", server_momentum, below=1)
        self.m: Weights = {}

    def send(self, weights: Weights) -> Weights:
        return {name: w + self.momentum * self.m.get(name, 0) for name, w in weights.items()}

    def step(self, round: ServerRound) -> Weights:
        self.m = {name: round.average[name] - start for name, start in round.start.items()}
        return round.average


class Rule(ClientRule):
    def __init__(self, beta: float = 0.01) -> None:
        self.beta = within("beta", beta)

    def begin(self, client: Client) -> None:
        self.pull = training.ProximalTerm(client.model, self.beta)

    def before_step(self, client: Client) -> None:
        self.pull.add_to_gradients()
