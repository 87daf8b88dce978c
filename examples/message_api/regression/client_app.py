"""An ordinary ClientApp. Each node's data follow a slightly different line."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    node = context.node_config["partition-id"]
    inputs = np.random.default_rng(node).normal(size=(200, 3))
    targets = inputs @ [2.0, -1.0, 0.1 * node]

    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    for _ in range(10):
        errors = inputs @ weights - targets
        weights -= 0.2 * errors @ inputs / len(inputs)
    if context.node_config.get("diverged"):  # to see what the server makes of it
        weights[0] = np.nan

    metrics = MetricRecord({"num-examples": len(inputs), "loss": float(np.mean(errors**2))})
    content = RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics})
    return Message(content, reply_to=message)
