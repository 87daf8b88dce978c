"""Compare `auto` with stock FedAvg, at the same rate, on the drawn runs of `tests/differential`.

A run counts if stock Flower ends it well. That picks stock's lucky draws, so a run in which `auto`
is behind is replayed with other cohorts and batches.

Usage: python -m benchmarks.drawn_runs [FIRST_SEED LAST_SEED]
"""

import logging
import sys
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import stats

from tests.differential.runs import Run
from unbitrium_flwr import DriftController

MARGIN, REPLAYS = 0.5, 4


def lead(run, stock_score):
    model, *_ = run.play(partial(run.api.wrap, controller=DriftController.auto()))
    return run.score(model) - stock_score


def is_behind_beyond_noise(run):
    twins = [replace(run, luck=luck) for luck in range(1, REPLAYS + 1)]
    leads = [lead(twin, twin.play()[1][-1]) for twin in twins]
    return stats.ttest_1samp(leads, -MARGIN, alternative="less").pvalue < 0.05


def main(first=5000, last=5620):
    logging.disable(logging.CRITICAL)
    leads = {}
    for run in map(Run.draw, range(first, last)):
        scores = run.play()[1]
        if run.is_healthy(scores):
            leads[run] = lead(run, scores[-1])
    behind = [run for run, points in leads.items() if points < -MARGIN]
    settled = {run.seed: round(leads[run], 1) for run in behind if is_behind_beyond_noise(run)}
    points = list(leads.values())
    print(
        f"{len(leads)} runs; the lead: mean {np.mean(points):.1f}, median {np.median(points):.1f}"
    )
    print(f"over {MARGIN} ahead: {sum(p > MARGIN for p in points)}; behind: {len(behind)}")
    print(f"over 3 behind: {sum(p < -3 for p in points)}; the worst: {min(points):.1f}")
    print(f"behind in the replays too: {len(settled)}, by seed: {settled}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
