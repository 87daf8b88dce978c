"""Where stock Flower ends with a sound model, the wrapper ends with the same one.

SEEDS=1000-2000 in the environment tries another range.
"""

import logging
import os
from functools import partial

import numpy as np
import pytest

from tests.differential.runs import Run
from unbitrium_flwr import DriftController

SEEDS = range(*map(int, os.environ.get("SEEDS", "5000-5620").split("-")))
PARTS = 2


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.CRITICAL)
    yield
    logging.disable(logging.NOTSET)


def distance(model, reference):
    """Over the weights; stock Flower gets integer counters wrong."""
    names = [name for name, array in reference.items() if array.ndim]
    ours, theirs = (np.concatenate([m[n].ravel() for n in names]) for m in (model, reference))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("part", range(PARTS))
def test_healthy_runs_end_as_in_stock_flower(part):
    healthy, harmed = 0, {}
    for run in map(Run.draw, SEEDS[part::PARTS]):
        stock, scores, _ = run.play()
        if not run.is_healthy(scores):
            continue
        healthy += 1
        plain, *_ = run.play(run.api.wrap)
        steered, *_ = run.play(partial(run.api.wrap, controller=DriftController()))
        # Training amplifies rounding, so the yardstick is what rounding alone does to stock.
        apart, behind = distance(plain, stock), scores[-1] - run.score(steered)
        if apart > 1e-4:
            nudged = [run.nudged(seed).play()[0] for seed in range(3)]
            apart -= 10 * max(distance(model, stock) for model in nudged)
            behind = run.score(plain) - run.score(steered)
        if apart > 1e-4 or behind > 0.5:
            harmed[run] = apart, behind
    assert not harmed
    assert healthy >= 200 / PARTS
