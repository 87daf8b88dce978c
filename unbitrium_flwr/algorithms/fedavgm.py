"""FedAvgM (Hsu et al., 2019): the server takes the mean update as a gradient, with momentum."""

from flwr.serverapp.strategy import FedAvgM

from unbitrium_flwr.algorithms.ranges import within


def Server(server_momentum: float = 0.9, server_learning_rate: float = 1.0) -> FedAvgM:
    return FedAvgM(
        server_momentum=within("server-momentum", server_momentum, below=1),
        server_learning_rate=within("server-learning-rate", server_learning_rate, zero=False),
    )
