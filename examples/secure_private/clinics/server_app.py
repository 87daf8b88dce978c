"""The server sees only sums, and releases only what has noise."""

import numpy as np
from flwr.app import Context
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from unbitrium_flwr import DriftController, LegacyDriftStrategy

from .data import ROWS, patients

app = ServerApp()


def evaluate(server_round, arrays, config):
    """Score the model on public data, which costs no privacy."""
    inputs, labels = patients(np.random.default_rng(10**6), 2000, rate=0.5)
    logits = inputs @ arrays[0]
    loss = np.mean(np.logaddexp(0, logits) - labels * logits)
    return float(loss), {"accuracy": float(np.mean((logits > 0) == labels))}


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, nodes = context.run_config, context.run_config["num-nodes"]
    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=nodes,
        min_available_clients=nodes,
        evaluate_fn=evaluate,
        initial_parameters=ndarrays_to_parameters([np.full(4, 0.5)]),
    )
    strategy = DifferentialPrivacyClientSideFixedClipping(
        strategy, config["noise-multiplier"], config["clipping-norm"], num_sampled_clients=nodes
    )
    strategy = LegacyDriftStrategy(
        strategy,
        controller=DriftController.auto(),
        drift_noise=config["drift-noise"],
        out=config["out"] or None,
    )
    masking = SecAggPlusWorkflow(num_shares=5, reconstruction_threshold=3, max_weight=ROWS)
    server = LegacyContext(context, ServerConfig(num_rounds=config["num-rounds"]), strategy)
    DefaultWorkflow(fit_workflow=masking)(grid, server)
