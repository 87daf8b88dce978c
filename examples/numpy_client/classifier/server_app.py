"""An ordinary ServerApp on the fit API, but for one line."""

import numpy as np
from flwr.app import Context
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedProx
from flwr.serverapp import ServerApp

from unbitrium_flwr import LegacyDriftStrategy


def server_fn(context: Context) -> ServerAppComponents:
    nodes = context.run_config["num-nodes"]
    strategy = FedProx(
        proximal_mu=0.1,
        min_fit_clients=nodes,
        min_available_clients=nodes,
        initial_parameters=ndarrays_to_parameters([np.full(4, 0.5)]),
    )
    strategy = LegacyDriftStrategy(strategy)  # <-- the line that changed
    config = ServerConfig(num_rounds=context.run_config["num-rounds"])
    return ServerAppComponents(strategy=strategy, config=config)


app = ServerApp(server_fn=server_fn)
