"""An ordinary NumPyClient, behind three mods."""

import numpy as np
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.client.mod import fixedclipping_mod, secaggplus_mod
from flwr.clientapp import ClientApp

from unbitrium_flwr import drift_mod

from .data import ROWS, patients


class Clinic(NumPyClient):
    def __init__(self, node: int) -> None:
        rng = np.random.default_rng(node)
        self.inputs, self.labels = patients(rng, ROWS, rate=rng.uniform(0.1, 0.9))

    def fit(self, parameters, config):
        (weights,) = parameters
        for _ in range(5):
            predicted = 1 / (1 + np.exp(-self.inputs @ weights))
            weights = weights - 0.3 * (predicted - self.labels) @ self.inputs / ROWS
        # The weight and the metrics travel in the clear: one weight for all, and no metrics.
        return [weights], ROWS, {}


def client_fn(context: Context) -> Client:
    return Clinic(context.node_config["partition-id"]).to_client()


# An update passes them from right to left: it is clipped, measured, and then masked.
app = ClientApp(client_fn=client_fn, mods=[secaggplus_mod, drift_mod, fixedclipping_mod])
