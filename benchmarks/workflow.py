"""Time each step of a user's work on a small and a large input. Up to 10 minutes.

Each stands beside the least that one could write by hand, or beside the same step without the
feature. The models are tiny, so that training hides nothing.

Usage: python benchmarks/workflow.py [--size small] [GROUP ...]
"""

import argparse
import itertools
import logging
import os
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from commands import as_in_a_plain_shell, print_row, timed, timed_study
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from models import random_model

from unbitrium_flwr import DriftStrategy, trackers
from unbitrium_flwr.app.checks.in_process import borrowed_process
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.training.data import load_dataset

ONE_FIGURE = """
import sys, pathlib, pandas as pd
from matplotlib.figure import Figure
out = pathlib.Path(sys.argv[1])
rounds = pd.concat(pd.read_json(path, lines=True) for path in out.glob("runs/*/rounds.jsonl"))
rounds.to_csv(sys.argv[2] + ".csv")
figure = Figure()
figure.subplots().plot(rounds.groupby("round")["drift-mean"].mean())
for kind in ("svg", "pdf"):
    figure.savefig(f"{sys.argv[2]}.{kind}")
"""
FIT_BY_HAND = """
import sys, pandas as pd
from unbitrium_flwr.partitioning.fitting import fit_mixture
rows = pd.read_csv(sys.argv[1], usecols=["site", "outcome"])
fit_mixture(rows.value_counts().unstack(fill_value=0).to_numpy())
"""
command = partial(timed, "unbitrium-flwr")


def clock():
    """With CPU_TIME=1, count the CPU time of commands too, but not that of Ray's processes."""
    if os.environ.get("CPU_TIME"):
        return time.process_time() + sum(os.times()[2:4])
    return time.perf_counter()


def seconds(step, *arguments):
    """Return the best of up to three turns. One that takes a second is not repeated."""
    turns = []
    while len(turns) < 3 and sum(turns) < 1:
        start = clock()
        step(*arguments)
        turns.append(clock() - start)
    return min(turns)


def report_beside_a_script(name, size, out):
    ours = seconds(command, "report", out)
    script = seconds(timed, sys.executable, "-c", ONE_FIGURE, out, out.with_name("by-hand"))
    return name, size, ours, "A script with one table and one figure", script


def start_up(folder, large):
    if not large:
        stock = seconds(timed, "flwr", "--help")
        yield "`--help`", "", seconds(command, "--help"), "`flwr --help`", stock
        names = (folder / f"{number}.toml" for number in itertools.count())
        yield "`init`", "", seconds(lambda: command("init", next(names))), "`flwr --help`", stock


def studies(folder, large):
    arms, lrs, seeds, rounds = (4, [0.03, 0.1, 0.3], 6, 25) if large else (2, [0.1, 0.3], 2, 3)
    strategies = ["fedavg", "fedavgm", "scaffold", "fedadam"][:arms]
    config = {"dataset": "digits", "model": "logistic", "validation": 0.1}
    config |= {"num-server-rounds": rounds, "arms": [{"strategy": name} for name in strategies]}
    tuned, plain = folder / "tuned", folder / "plain"
    ours = timed_study(config | {"seeds": list(range(seeds)), "tune": {"lr": lrs}}, tuned)
    runs = len(list((tuned / "runs").iterdir()))
    size = f"{runs} runs of {rounds} rounds"
    config["seeds"] = list(range(runs // arms))
    yield (
        "A tuned study",
        size,
        ours,
        "As many runs, untuned",
        (first := timed_study(config, plain)),
    )

    yield (report := report_beside_a_script("`report`", size, plain))
    yield "A finished study again", size, timed_study(config, plain), "`report`", report[2]

    halves = [folder / "even", folder / "odd"]
    for parity, half in enumerate(halves):
        manifest = Manifest.read(shutil.copytree(plain, half))
        replace(manifest, runs=[r for r in manifest.runs if r.seed % 2 == parity]).write(half)
    merged = (folder / f"merged-{number}" for number in itertools.count())
    ours = seconds(lambda: command("merge", *halves, "--out", next(merged)))
    yield "`merge`", size, ours, "`report`", report[2]

    longer = timed_study(config | {"num-server-rounds": rounds + 1}, plain)
    yield "One more round", size, longer, "The whole study", first


def tracking(folder, large):
    import mlflow
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    rounds, metrics = 500 if large else 10, {f"metric-{n}": n / 7 for n in range(20)}
    offline = {"mode": "offline", "dir": str(folder), "settings": {"silent": True}}
    mlflow.set_tracking_uri(f"sqlite:///{folder / 'mlflow.db'}")

    def send(make):
        with make() as tracker:
            for number in range(rounds):
                tracker(number, metrics)

    def to_tensorboard():
        with SummaryWriter(folder / "theirs") as writer:
            for number, (name, value) in itertools.product(range(rounds), metrics.items()):
                writer.add_scalar(name, value, number)

    def to_mlflow():
        with mlflow.start_run():
            for number in range(rounds):
                mlflow.log_metrics(metrics, step=number)

    def to_wandb():
        with wandb.init(**offline) as run:
            for number in range(rounds):
                run.log(metrics, step=number)

    for name, make, by_hand in (
        ("TensorBoard", partial(trackers.TensorBoard, folder / "ours"), to_tensorboard),
        ("MLflow, SQLite", trackers.MLflow, to_mlflow),
        ("W&B, offline", partial(trackers.WandB, **offline), to_wandb),
    ):
        make().close()  # The first run starts a service or makes a database.
        size = f"{rounds} rounds of {len(metrics)} metrics"
        yield name, size, seconds(send, make), "The library's own calls", seconds(by_hand)


def tables(folder, large):
    rows, sites = (500_000, 5000) if large else (2000, 20)
    rng = np.random.default_rng(0)
    site = rng.integers(sites, size=rows)
    shares = rng.dirichlet(np.full(10, 0.5), sites).cumsum(axis=1)
    table = pd.DataFrame(rng.normal(size=(rows, 16)).round(3)).add_prefix("x")
    table["ward"] = rng.choice(["north", "south", "east", "west"], rows)
    table["site"] = [f"site-{number}" for number in site]
    table["outcome"] = (rng.random((rows, 1)) > shares[site, :-1]).sum(axis=1)
    csv, parquet, size = folder / "sites.csv", folder / "sites.parquet", f"{rows:,} rows"
    table.to_csv(csv, index=False)
    table.to_parquet(parquet)

    def by_hand(read, path):
        table = read(path)
        clients, labels = (pd.factorize(table.pop(name))[0] for name in ("site", "outcome"))
        inputs = pd.get_dummies(table).astype("float32")
        return ((inputs - inputs.mean()) / inputs.std()).to_numpy(), labels, clients

    load = partial(load_dataset, label_column="outcome", client_column="site")
    for name, read, path in (("CSV", pd.read_csv, csv), ("Parquet", pd.read_parquet, parquet)):
        ours, theirs = seconds(load, str(path)), seconds(by_hand, read, path)
        yield f"A {name} table as data", size, ours, "pandas, without checks", theirs
    ours = seconds(command, "fit", csv, "--client-column", "site", "--label-column", "outcome")
    script = seconds(timed, sys.executable, "-c", FIT_BY_HAND, csv)
    yield "`fit`", f"{size}, {sites:,} clients", ours, "pandas, then `fit_mixture`", script


class AnsweringGrid:
    """Ten clients that answer at once, with models that were made before."""

    def __init__(self, model):
        self.start, *self._models = (
            ArrayRecord({k: Array(v * (1 + n / 1000) if v.ndim else v) for k, v in model.items()})
            for n in range(11)
        )

    def get_node_ids(self):
        return range(10)

    def push_messages(self, messages):
        self._sent = list(messages)
        for number, message in enumerate(self._sent):
            vars(message.metadata)["_message_id"] = str(number)  # as Flower's grids do
        return [message.metadata.message_id for message in self._sent]

    def pull_messages(self, message_ids):
        metrics = MetricRecord({"num-examples": 100, "loss": 0.5})
        return [
            Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
            for arrays, message in zip(self._models, self._sent, strict=True)
        ]


def deployments(folder, large):
    outs = (folder / f"live-{number}" for number in itertools.count())

    def save(number, arrays):
        with (folder / "model.npz").open("wb") as file:
            np.savez(file, *arrays.to_numpy_ndarrays())
            file.flush()
            os.fsync(file.fileno())

    def serve(grid, rounds, out=None, evaluate=None):
        with borrowed_process():
            strategy = DriftStrategy(FedAvg(fraction_evaluate=0), out=out)
            strategy.start(grid, grid.start, num_rounds=rounds, evaluate_fn=evaluate)

    def stored(grid, rounds):
        serve(grid, rounds, out=next(outs))

    cases = [("ResNet-18", 10), ("LeNet", 1000)] if large else [("LeNet", 10)]
    for model, rounds in cases:
        grid, size = AnsweringGrid(random_model(model)), f"{rounds:,} rounds of {model}"
        ours, theirs = seconds(stored, grid, rounds), seconds(serve, grid, rounds, None, save)
        yield "A deployment with `out=`", size, ours, "`np.savez` of each round's model", theirs
    last = max(folder.glob("live-*"), key=lambda path: path.stat().st_mtime)
    yield report_beside_a_script("A deployment's `report`", f"{rounds:,} rounds", last)


GROUPS = {group.__name__: group for group in (start_up, studies, tracking, tables, deployments)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", choices=GROUPS, help="default: all")
    parser.add_argument("--size", choices=("small", "large"), help="default: both")
    arguments = parser.parse_args()
    as_in_a_plain_shell()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    logging.disable(logging.WARNING)
    print("| Step | Input | Time | Beside | Its time | Speed-up |\n|---|---|--:|---|--:|--:|")
    for group in arguments.groups or GROUPS:
        for size in [arguments.size] if arguments.size else ("small", "large"):
            with tempfile.TemporaryDirectory() as folder:
                for *step, ours, beside, theirs in GROUPS[group](Path(folder), size == "large"):
                    times = f"{ours:.3g} s", beside, f"{theirs:.3g} s"
                    print_row(*step, *times, f"{theirs / ours:.2f}")


if __name__ == "__main__":
    main()
