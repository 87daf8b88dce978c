"""Federated algorithms: a server part, which is any Message API strategy, and a client rule.

Each built-in one is a file with a `Server` and, if its clients do anything special, a `Rule`.
"""

from unbitrium_flwr.algorithms.server_rule import ServerRound, ServerRule
from unbitrium_flwr.training.local.rule import ClientRule

__all__ = ["TITLES", "ClientRule", "ServerRound", "ServerRule"]

TITLES = {
    title.lower(): title
    for title in (
        *("FedAvg", "FedProx", "SCAFFOLD", "FedNova", "FedAvgM", "FedAdam", "FedYogi"),
        *("FedAdagrad", "FedDyn", "FedACG", "MOON", "FedSAM", "FedLC"),
    )
}
