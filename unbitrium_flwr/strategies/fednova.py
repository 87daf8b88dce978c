"""FedNova (Wang et al., NeurIPS 2020)."""

import math
from collections.abc import Sequence

import numpy as np
from flwr.app import Message, RecordDict

from unbitrium_flwr.strategies.weighted_updates import WeightedUpdates, metrics_of

NOVA_STEPS = "nova-steps"


class FedNova(WeightedUpdates):
    """Average updates per local step, so that clients that work more do not count more.

    With shares p, steps a and updates d, the model moves by sum(p*a) * sum(p*d/a).
    Clients report a as the metric "nova-steps"; see `LocalSettings.nova_steps`.
    The arguments are FedAvg's.
    """

    def _fault(self, content: RecordDict) -> str | None:
        steps = metrics_of(content).get(NOVA_STEPS)
        if not (isinstance(steps, int | float) and 0 < steps < math.inf):
            return f"the metric {NOVA_STEPS!r} is missing or not above 0; see nova_steps"
        return super()._fault(content)

    def _step_factors(self, replies: Sequence[Message], shares: np.ndarray) -> np.ndarray:
        steps = np.array([metrics_of(reply.content)[NOVA_STEPS] for reply in replies], dtype=float)
        return math.fsum(shares * steps) * shares / steps
