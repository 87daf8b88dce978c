"""Time configs/reference.toml here, on stock Flower, on BlazeFL and on pfl. About 20 minutes.

BlazeFL 3.0 needs Python 3.14, at its best free-threaded, and pfl 0.6 one below 3.13, so each
has an interpreter of its own with torch and that package.

Usage: python benchmarks/study.py --data-dir DIR --blazefl PYTHON --pfl PYTHON
"""

import argparse
import os
import tempfile
import tomllib
from pathlib import Path
from statistics import fmean, median

import numpy as np
from commands import PEERS, ROOT, flwr_runs, printed_rounds, timed

from unbitrium_flwr.app.clients import split_among_clients
from unbitrium_flwr.app.settings import RunSettings
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.study.config import read_study
from unbitrium_flwr.training.data import load_dataset

CONFIG = ROOT / "configs" / "reference.toml"
CORES = os.cpu_count()


def export(folder, data_dir, runs):
    """Store the data as each peer likes it: arrays by client, and Parquet for Flower Datasets."""
    import datasets

    data = load_dataset("fashion-mnist", data_dir)
    for settings in {run.seed: RunSettings.parse(run.settings) for run in runs}.values():
        rows = np.stack(split_among_clients(data, settings).rows)
        train = {"images": data.train_inputs[rows], "labels": data.train_labels[rows]}
        test = {"test_images": data.test_inputs, "test_labels": data.test_labels}
        np.savez(folder / f"{settings.seed}.npz", **train, **test)
    datasets.disable_progress_bars()
    for name in ("train", "test"):
        images, labels = getattr(data, f"{name}_inputs"), getattr(data, f"{name}_labels")
        encode = datasets.Image().encode_example
        split = datasets.Dataset.from_dict(
            {"image": [encode(image[0]) for image in images], "label": labels}
        )
        split.cast_column("image", datasets.Image()).to_parquet(folder / "hub" / f"{name}.parquet")


def our_study(out, data_dir):
    seconds, _ = timed("unbitrium-flwr", "study", CONFIG, "--out", out, "--data-dir", data_dir)
    runs = Manifest.read(out).runs
    # From the first run's start to the last one's end, so warm-up and round 0 count too.
    began = min(path.stat().st_mtime for path in out.glob("runs/*/inputs.json"))
    ended = max(path.stat().st_mtime for path in out.glob("runs/*/outcome.json"))
    rounds = sum(run.rounds for run in runs)
    fedavg = [run.store(out).rounds()[-1]["accuracy"] for run in runs if run.arm == "FedAvg"]
    return seconds, (ended - began) / rounds, fmean(fedavg)


def our_run(flwr_run, out, data_dir):
    config = tomllib.loads(CONFIG.read_text()) | {"out": str(out), "data-dir": data_dir}
    words = [
        f"{key}={value!r}".replace("True", "true")
        for key, value in config.items()
        if key not in ("title", "seeds", "arms")
    ]
    seconds, _ = flwr_run(ROOT, 100, " ".join(words))
    rounds = Manifest.read(out).runs[0].store(out).rounds()
    return seconds, median(row["seconds"] for row in rounds[2:]), rounds[-1]["accuracy"]


def peer_study(start, runs):
    """Return the total seconds, the median round, and the mean accuracy of FedAvg's seeds."""
    results = [start(RunSettings.parse(run.settings)) for run in runs]
    rounds = [printed_rounds(output) for _, output in results]
    fedavg = [score for run, (_, score) in zip(runs, rounds, strict=True) if run.arm == "FedAvg"]
    return sum(seconds for seconds, _ in results), median(r for r, _ in rounds), fmean(fedavg)


def measure(folder, arguments):
    runs, data_dir = read_study(CONFIG, arguments.data_dir).runs, arguments.data_dir
    export(folder, data_dir, runs)

    def script(*command):
        return lambda s: timed(*command, folder / f"{s.seed}.npz", s.seed)

    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", CORES, "--master-addr=127.0.0.1")
    peers = {
        "BlazeFL": script(arguments.blazefl, PEERS / "with_blazefl.py"),
        "pfl": script(arguments.pfl, *torchrun, PEERS / "with_pfl.py"),
    }
    # Three times, since one study is one sample where each peer has twelve.
    studies = [our_study(folder / f"study-{attempt}", data_dir) for attempt in range(3)]
    yield "unbitrium-flwr study", sorted(studies)[1]
    for name, start in peers.items():
        start(RunSettings.parse(runs[0].settings))  # fills the file cache
        yield name, peer_study(start, runs)
    with flwr_runs() as flwr_run:

        def stock(settings):
            mu = settings.proximal_mu * (settings.strategy == "fedprox")
            config = f"data='{folder / 'hub'}' mu={mu} seed={settings.seed}"
            return flwr_run(PEERS / "stock_flower", 100, config)

        yield "One flwr run of this app", our_run(flwr_run, folder / "run", data_dir)
        yield "Stock Flower", peer_study(stock, runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for option in ("--data-dir", "--blazefl", "--pfl"):
        parser.add_argument(option, required=True)
    arguments = parser.parse_args()
    print("| | Whole (s) | A round (s) | FedAvg's accuracy |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (seconds, a_round, accuracy) in measure(Path(folder), arguments):
            print(f"| {name} | {seconds:.1f} | {a_round:.3f} | {accuracy:.1%} |", flush=True)


if __name__ == "__main__":
    main()
