"""Flower strategies that measure drift and screen replies, for both of Flower's APIs."""

from unbitrium_flwr.strategies.fit_api import LegacyDriftStrategy
from unbitrium_flwr.strategies.message_api import DriftStrategy
from unbitrium_flwr.strategies.records import canonical_order, view_array

__all__ = ["DriftStrategy", "LegacyDriftStrategy", "canonical_order", "view_array"]
