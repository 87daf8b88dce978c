"""Flower strategies that measure drift and screen replies, for both of Flower's APIs."""

from unbitrium_flwr.strategies.fednova import FedNova
from unbitrium_flwr.strategies.flower.fit_api import LegacyDriftStrategy
from unbitrium_flwr.strategies.flower.message_api import DriftStrategy
from unbitrium_flwr.strategies.flower.records import canonical_order, view_array
from unbitrium_flwr.strategies.flower.sampling import sample_repeatably, tell_partition
from unbitrium_flwr.strategies.flower.secagg.mod import drift_mod
from unbitrium_flwr.strategies.scaffold import Scaffold

__all__ = [
    "DriftStrategy",
    "FedNova",
    "LegacyDriftStrategy",
    "Scaffold",
    "canonical_order",
    "drift_mod",
    "sample_repeatably",
    "tell_partition",
    "view_array",
]
