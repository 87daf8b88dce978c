"""Time configs/reference.toml here, on BlazeFL, on pfl and on stock Flower. Up to an hour.

Every side gets LeNet in plain torch. Stock Flower takes most of the time; see --stock-runs.

Usage: python benchmarks/study.py --data-dir DIR --blazefl PYTHON --pfl PYTHON
"""

import json
import tempfile
import tomllib
from pathlib import Path
from statistics import fmean, median

from commands import (
    OWN_LENET,
    PEERS,
    ROOT,
    as_in_a_plain_shell,
    flwr_runs,
    print_head,
    print_row,
    printed_rounds,
    timed_study,
)
from peer_runs import Peers, as_peer_run, peer_arguments

from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.training.data import load_dataset

CONFIG = tomllib.loads((ROOT / "configs" / "reference.toml").read_text()) | OWN_LENET


def our_study(config, out):
    """Return the total seconds, those of a round, and the mean accuracy of FedAvg's seeds."""
    seconds = timed_study(config, out)
    runs = Manifest.read(out).runs
    # From the first run's start to the last one's end, so warm-up and round 0 count too.
    began = min(run.store(out).inputs_file.stat().st_mtime for run in runs)
    ended = max(run.store(out).outcome_file.stat().st_mtime for run in runs)
    fedavg = [run.store(out).rounds()[-1]["accuracy"] for run in runs if run.arm == "FedAvg"]
    return seconds, (ended - began) / sum(run.rounds for run in runs), fmean(fedavg)


def peer_study(peers, peer, hand_tuned):
    """BlazeFL has no FedProx, and pfl's is slower than its FedAvg, so all runs are FedAvg."""
    result = peers.run(peer, [as_peer_run(one, hand_tuned=hand_tuned) for one in peers.settings])
    seconds, accuracies = zip(*(run[max(run)] for run in result.runs), strict=True)
    return result.seconds, sum(seconds) / sum(map(max, result.runs)), fmean(accuracies)


def stock_study(flwr_run, runs, count, folder):
    """Make `count` runs, and scale the time up. FedAvg, the cheapest arm, comes first."""
    totals, rounds, fedavg = [], [], []
    for settings in sorted(runs, key=lambda settings: settings.seed)[:count]:
        mu = settings.proximal_mu * (settings.strategy == "fedprox")
        config = f"data='{folder}' mu={mu} seed={settings.seed}"
        config += f" rounds={settings.num_server_rounds}"
        seconds, output = flwr_run(PEERS / "stock_flower", settings.num_clients, config)
        a_round, accuracy = printed_rounds(output)
        totals.append(seconds)
        rounds.append(a_round)
        fedavg += [] if mu else [accuracy]
    scaled = f", scaled up from {len(totals)} of the {len(runs)} runs" * (len(totals) < len(runs))
    return f"Stock Flower{scaled}", (fmean(totals) * len(runs), median(rounds), fmean(fedavg))


def write_parquet(folder, data_dir):
    """Store the data as Flower Datasets gets them from the Hugging Face Hub."""
    import datasets

    data, encode = load_dataset("fashion-mnist", data_dir), datasets.Image().encode_example
    datasets.disable_progress_bars()
    for name in ("train", "test"):
        images, labels = getattr(data, f"{name}_inputs"), getattr(data, f"{name}_labels")
        split = datasets.Dataset.from_dict(
            {"image": [encode(image[0]) for image in images], "label": labels}
        )
        split.cast_column("image", datasets.Image()).to_parquet(folder / f"{name}.parquet")


def our_run(flwr_run, config, out):
    settings = {k: v for k, v in config.items() if k not in ("title", "seeds", "arms")}
    words = [f"{key}={json.dumps(value)}" for key, value in (settings | {"out": str(out)}).items()]
    seconds, _ = flwr_run(ROOT, config["num-clients"], " ".join(words))
    rounds = Manifest.read(out).runs[0].store(out).rounds()
    return seconds, median(row["seconds"] for row in rounds[2:])


def compare(folder, arguments):
    config = CONFIG | {"data-dir": arguments.data_dir}
    peers = Peers(config, folder, arguments)
    peers.warm_up()
    studies = [our_study(config, folder / f"study-{n}") for n in range(arguments.repeats)]
    ours = sorted(studies)[len(studies) // 2]

    def show(name, figures):
        seconds, a_round, accuracy = figures
        cells = f"{seconds:.1f} s", f"{seconds / ours[0]:.2f}", f"{a_round:.3f} s"
        print_row(name, *cells, f"{accuracy:.1%}")

    runs = len(peers.settings)
    print_head("", f"{runs} runs", "Study's speed-up", "A round", "FedAvg's accuracy")
    show("`unbitrium-flwr study`", ours)
    for peer in peers.names:
        show(f"{peer}, model tuned by hand", peer_study(peers, peer, hand_tuned=True))
        if arguments.as_written:
            show(f"{peer}, model as written", peer_study(peers, peer, hand_tuned=False))
    if arguments.stock_runs != 0:
        write_parquet(folder / "hub", arguments.data_dir)
        with flwr_runs() as flwr_run:
            show(*stock_study(flwr_run, peers.settings, arguments.stock_runs, folder / "hub"))
    if arguments.single_run:
        with flwr_runs() as flwr_run:
            seconds, a_round = our_run(flwr_run, config, folder / "run")
        print(f"\nA single `flwr run` of this app takes {seconds:.1f} s, {a_round:.3f} s a round.")
    times = ", ".join(f"{seconds:.1f} s" for seconds, *_ in studies)
    print(
        f"\nThe study's row is the median of {times}." if studies[1:] else "\nEach side ran once."
    )


def main():
    parser = peer_arguments(__doc__)
    parser.add_argument("--stock-runs", type=int, help="how many to make on stock Flower; or all")
    parser.add_argument("--as-written", action="store_true", help="peers also get the plain model")
    parser.add_argument("--single-run", action="store_true", help="also time one `flwr run .`")
    parser.add_argument("--repeats", type=int, default=3, help="of our study; the median counts")
    arguments = parser.parse_args()
    as_in_a_plain_shell()
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), arguments)


if __name__ == "__main__":
    main()
