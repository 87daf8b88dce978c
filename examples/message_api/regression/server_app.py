"""An ordinary ServerApp, but for one line."""

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from unbitrium_flwr import DriftStrategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=config["num-nodes"])
    strategy = DriftStrategy(strategy)  # <-- the line that changed
    result = strategy.start(
        grid,
        ArrayRecord([np.ones(3)]),
        num_rounds=config["num-rounds"],
        timeout=config["round-timeout"],
    )
    (weights,) = result.arrays.to_numpy_ndarrays()
    print(f"Final weights: {weights.tolist()}")
