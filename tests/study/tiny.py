"""A study whose runs take a few hundredths of a second."""

import numpy as np

from tests.in_process import results
from unbitrium_flwr.results.manifest import Manifest

TINY = {
    "dataset": "tests.study.tiny:points",
    "model": "logistic",
    "num-clients": 3,
    "fraction-train": 1.0,
    "num-server-rounds": 2,
    "local-epochs": 1,
}


def points(data_dir):
    inputs = np.random.default_rng(0).normal(size=(400, 3))
    return (inputs[:200], inputs[:200].argmax(1)), (inputs[200:], inputs[200:].argmax(1))


def snapshot(folder):
    files = [path for path in folder.rglob("[!.]*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def all_results(out):
    return {run.label: results(run.store(out)) for run in Manifest.read(out).runs}
