"""An ordinary NumPyClient. Each node sees the two classes in other proportions."""

import numpy as np
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp


class LogisticClient(NumPyClient):
    def __init__(self, node: int) -> None:
        rng = np.random.default_rng(node)
        self.labels = rng.random(100) < rng.uniform(0.1, 0.9)
        self.inputs = rng.normal(size=(100, 4)) + np.outer(self.labels - 0.5, [2, -2, 1, 0])

    def fit(self, parameters, config):
        (start,) = parameters
        weights = start.copy()
        for _ in range(5):
            predicted = 1 / (1 + np.exp(-self.inputs @ weights))
            gradient = (predicted - self.labels) @ self.inputs / len(self.labels)
            weights -= 0.3 * (gradient + config["proximal_mu"] * (weights - start))
        return [weights], len(self.labels), {}

    def evaluate(self, parameters, config):
        logits = self.inputs @ parameters[0]
        loss = np.mean(np.logaddexp(0, logits) - self.labels * logits)
        return float(loss), len(self.labels), {}


def client_fn(context: Context) -> Client:
    return LogisticClient(context.node_config["partition-id"]).to_client()


app = ClientApp(client_fn=client_fn)
