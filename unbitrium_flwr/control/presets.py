"""The controllers that a run config can name."""

from collections.abc import Callable
from functools import partial

from unbitrium_flwr.control.alternatives import InverseDriftMu, LossDrivenMu
from unbitrium_flwr.control.controller import DriftController
from unbitrium_flwr.control.table_policy import LEVERS, TablePolicy

CONTROLLERS: dict[str, Callable[[], DriftController]] = {
    "default": DriftController,
    "auto": DriftController.auto,
    **{f"{lever}-only": partial(DriftController, TablePolicy(lever)) for lever in LEVERS},
    "inverse-drift": partial(DriftController, InverseDriftMu()),
    "loss-driven": partial(DriftController, LossDrivenMu()),
}
