"""FedNova (Wang et al., NeurIPS 2020): average the updates per local step."""

from typing import TYPE_CHECKING

from unbitrium_flwr.algorithms import ClientRule
from unbitrium_flwr.strategies.fednova import NOVA_STEPS, FedNova

if TYPE_CHECKING:
    from unbitrium_flwr.training.local.loop import Client


def Server() -> FedNova:
    return FedNova()


class Rule(ClientRule):
    def end(self, client: Client) -> None:
        steps = client.settings.nova_steps(client.steps, momentum=client.momentum)
        client.metrics[NOVA_STEPS] = steps
