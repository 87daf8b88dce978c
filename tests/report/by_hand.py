"""Results folders with chosen numbers, so that what a report says can be checked on paper."""

import numpy as np
from flwr.app import ArrayRecord

from unbitrium_flwr.report.finding import state_finding
from unbitrium_flwr.report.runs import read_results
from unbitrium_flwr.report.summary import summarize
from unbitrium_flwr.report.tables.study import summary_lines
from unbitrium_flwr.results.manifest import Manifest, PlannedRun

INPUTS = {
    "fingerprints": {"data": "d", "partition": "p"},
    "class-names": ["a", "b"],
    "training-rows": 20,
    "test-rows": 10_000,
    "constant-score": 0.1,
}


def study(out, curves, *, inputs=None, rounds=None, **manifest):
    """`curves` gives each arm, or each (arm, lr), a list of scores by round for each seed."""
    inputs, runs = INPUTS | (inputs or {}), []
    for key, seeds in curves.items():
        arm, cell = (key, {}) if isinstance(key, str) else (key[0], {"lr": key[1]})
        for seed, scores in enumerate(seeds):
            planned = rounds or len(scores) - 1
            settings = {"seed": seed, "num-server-rounds": planned, "eval-every": 1}
            runs.append(PlannedRun(arm, settings, cell))
            store = runs[-1].store(out)
            store.begin(inputs, {"label-counts": np.full((2, 2), 5)})
            for number, score in enumerate(scores):
                store.commit({"round": number, inputs.get("score", "accuracy"): score})
            stopped = len(scores) - 1 < planned
            outcome = {"status": "stopped" if stopped else "finished", "rounds": len(scores) - 1}
            store.finish(ArrayRecord(), outcome | {"reason": None, "model-sha256": repr(key)})
    Manifest("By hand", runs[0].arm, runs, **manifest).write(out)
    return out


def deployment(out, rows):
    run = PlannedRun("FedAvg")
    run.store(out).begin({"fingerprints": {}})
    for number, row in enumerate(rows, 1):
        run.store(out).commit({"round": number, **row})
    Manifest("Live", run.arm, [run], kind="deployment").write(out)
    return out


def said(*folders):
    """Return the finding, and the summary's lines by arm."""
    results = read_results(folders)
    summaries = summarize(results)
    lines = zip(summaries, summary_lines(results, summaries), strict=True)
    return " ".join(state_finding(results, summaries)), {s.arm.label: line for s, line in lines}
