"""A differentially private release of the clients' components."""

import math
import os

import numpy as np
from numpy.typing import NDArray


def randomized_response(
    components: NDArray[np.int64], num_components: int, epsilon: float
) -> NDArray[np.int64]:
    """Report each component truly with chance e^epsilon / (e^epsilon + M - 1), else another.

    The noise comes from the operating system's secure generator, never from a seed.
    """
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and above 0, not {epsilon!r}.")
    # The same law as: with this chance, answer uniformly over all the components.
    odds = num_components * math.exp(-epsilon)
    uniform_chance = odds / (odds - math.expm1(-epsilon))
    coins, dice = np.frombuffer(os.urandom(16 * len(components)), np.uint64).reshape(2, -1)
    # Rounding the chance up only ever adds noise.
    uniform = (coins >> np.uint64(11)) <= uniform_chance * 2.0**53
    anyone = (dice % np.uint64(num_components)).astype(np.int64)
    return np.where(uniform, anyone, components).astype(np.int64)
