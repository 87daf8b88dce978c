"""SCAFFOLD (Karimireddy et al., ICML 2020): clients follow g + c - c_i.

Deployments use the same two parts, which hold the arithmetic.
"""

from typing import TYPE_CHECKING

from unbitrium_flwr import training
from unbitrium_flwr.algorithms import ClientRule
from unbitrium_flwr.algorithms.ranges import within
from unbitrium_flwr.strategies.scaffold import CONTROL, Scaffold

if TYPE_CHECKING:
    from unbitrium_flwr.training.local.loop import Client


def Server(server_lr: float = 1.0) -> Scaffold:
    return Scaffold(server_lr=within("server-lr", server_lr, zero=False))


class Rule(ClientRule):
    def begin(self, client: Client) -> None:
        self.correction = training.ScaffoldCorrection(client.model, client.message, client.state)

    def before_step(self, client: Client) -> None:
        self.correction.add_to_gradients()

    def after_step(self, client: Client) -> None:
        self.correction.step(client.settings.lr)

    def end(self, client: Client) -> None:
        client.reply[CONTROL] = self.correction.finish()
