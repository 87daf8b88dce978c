"""Compare `auto` with stock FedAvg, at the same rate, on the drawn runs of `tests/differential`.

A run counts if stock Flower ends it well. That picks stock's lucky draws, so a run in which `auto`
is behind is replayed with other cohorts and batches.

Usage: PYTHONPATH=. python benchmarks/drawn_runs.py [FIRST_SEED LAST_SEED]
"""

import logging
import sys
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import stats

from configs.evidence import ablations
from tests.differential.runs import Run
from unbitrium_flwr import DriftController

MARGIN, REPLAYS = 0.5, 4


def lead(run, stock_score, controller=DriftController.auto):
    model, *_ = run.play(partial(run.api.wrap, controller=controller()))
    return run.score(model) - stock_score


def is_behind_beyond_noise(run):
    twins = [replace(run, luck=luck) for luck in range(1, REPLAYS + 1)]
    leads = [lead(twin, twin.play()[1][-1]) for twin in twins]
    return stats.ttest_1samp(leads, -MARGIN, alternative="less").pvalue < 0.05


def row(name, leads):
    counts = (sum(p > MARGIN for p in leads), *(sum(p < -m for p in leads) for m in (MARGIN, 3)))
    print(
        f"| {name} | {np.mean(leads):+.1f} | {np.median(leads):+.1f}",
        *counts,
        sep=" | ",
        end=" |\n",
    )


def main(first=6000, last=6620):
    logging.disable(logging.CRITICAL)
    played = ((run, run.play()[1]) for run in map(Run.draw, range(first, last)))
    stock = {run: scores[-1] for run, scores in played if run.is_healthy(scores)}
    leads = {run: lead(run, score) for run, score in stock.items()}
    print(f"| {len(stock)} runs | Mean lead | Median | Ahead | Behind | Over 3 behind |")
    row("auto", list(leads.values()))
    for name in ("no_restart", "always_averaging"):
        row(name, [lead(*pair, getattr(ablations, name)) for pair in stock.items()])
    behind = [run for run, points in leads.items() if points < -MARGIN]
    settled = {run.seed: round(leads[run], 1) for run in behind if is_behind_beyond_noise(run)}
    print(f"auto's worst: {min(leads.values()):.1f}; behind in the replays too, by seed: {settled}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
