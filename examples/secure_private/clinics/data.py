"""Made-up patients. Each clinic sees the two outcomes in other proportions."""

import numpy as np

ROWS = 100
SIGNS = np.array([2.0, -2.0, 1.0, 0.0])


def patients(rng: np.random.Generator, count: int, rate: float) -> tuple[np.ndarray, np.ndarray]:
    labels = rng.random(count) < rate
    return rng.normal(size=(count, len(SIGNS))) + np.outer(labels - 0.5, SIGNS), labels
