"""`DriftController.auto()`, each time without one of its parts."""

import math

from unbitrium_flwr import DriftController
from unbitrium_flwr.control.acceleration import Acceleration


def _auto(**constants):
    return lambda: DriftController(acceleration=Acceleration(**constants))


no_momentum = _auto(max_momentum=0.0)
no_averaging = _auto(max_window=0.0)
always_averaging = _auto(steady=math.inf)
no_smoothing = _auto(smoothing=0.0)
no_restart = _auto(overshoot=-math.inf)
