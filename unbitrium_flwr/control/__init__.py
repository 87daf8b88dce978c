"""From a round's summary to the next round's settings, as pure steps over small states."""

from unbitrium_flwr.control.alternatives import InverseDriftMu, LossDrivenMu
from unbitrium_flwr.control.controller import DriftController
from unbitrium_flwr.control.keys import ConfigKeys
from unbitrium_flwr.control.policy import Decision, Policy, Signal
from unbitrium_flwr.control.table_policy import TablePolicy

__all__ = [
    "ConfigKeys",
    "Decision",
    "DriftController",
    "InverseDriftMu",
    "LossDrivenMu",
    "Policy",
    "Signal",
    "TablePolicy",
]
