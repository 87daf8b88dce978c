"""FedAvg (McMahan et al., AISTATS 2017): average the clients' weights by their examples."""

from flwr.serverapp.strategy import FedAvg


def Server() -> FedAvg:
    return FedAvg()
