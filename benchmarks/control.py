"""The controller against FedAvg and fixed mu, as real studies. Under an hour on 2 cores.

For each model, split and number of epochs it finds FedAvg's best learning rate, then runs every
arm at 1, 4 and 40 times that. It resumes if interrupted.

Usage: python benchmarks/control.py --out DIR [--data-dir DIR]
"""

import argparse
import itertools
from pathlib import Path

import pandas as pd

from unbitrium_flwr.study import run_study

MODELS = ("Synthetic", "MLP", "CNN")
SEEDS = [0, 1, 2]
ROUNDS = 40
MULTIPLES = (1, 4, 40)
FIXED_MU = [0.01, 0.1, 1.0]
MOST_SEARCH_STEPS = 3
HEALTHY_WITHIN, DIVERGED_BELOW = 2, 10  # points under FedAvg at its best rate
# The defaults were chosen on these settings; docs/control.md says with which seeds.
TUNED_ON = {
    ("MLP", "skewed", 10),
    ("MLP", "near-IID", 1),
    ("CNN", "near-IID", 1),
    ("CNN", "near-IID", 10),
    ("CNN", "skewed", 1),
}


def workload(model, split, epochs):
    """Return a setting's study config, a first guess at its rate, and the search's step."""
    config = {
        "seeds": SEEDS,
        "num-server-rounds": ROUNDS,
        "local-epochs": epochs,
        "batch-size": 20,
        "eval-every": 2,
    }
    if model == "Synthetic":
        data = "synthetic:1,1" if split == "skewed" else "synthetic:iid"
        config |= {"dataset": data, "model": "logistic", "fraction-train": 1 / 3}
        return config, (0.09 if split == "skewed" else 9.0) / (3 if epochs > 1 else 1), 3
    config |= {
        "dataset": "control_data:fashion",
        "code-dir": str(Path(__file__).absolute().parent),
        "model": "mlp" if model == "MLP" else "lenet",
        "num-clients": 100,
        "fraction-train": 0.1,
        "mixture": "cross-domain" if split == "skewed" else "dirichlet:100",
        "client-sizes": 400 if epochs == 1 else 60 if model == "MLP" else 40,
    }
    return config, 0.1 if model == "MLP" else 0.2, 2


def scores(config, arms, rates, out, data_dir):
    """Return accuracy in percent over the last ten rounds, by arm and rate."""
    study = config | {"arms": arms, "sweep": {"lr": sorted(rates)}}
    rounds = run_study(study, out, data_dir=data_dir, quiet=True).dropna(subset="accuracy")

    def late_accuracy(run):
        # A run that stopped early is left with its last good model.
        by_round = run.set_index("round")["accuracy"].reindex(range(ROUNDS + 1)).ffill()
        return 100 * by_round[ROUNDS - 8 :: 2].mean()

    by_run = rounds.groupby(["arm", "lr", "seed"])[["round", "accuracy"]].apply(late_accuracy)
    return by_run.groupby(["arm", "lr"]).mean()


def measure(setting, out, data_dir):
    config, guess, step = workload(*setting)
    folder = out / "-".join(map(str, setting)).lower()

    def rate(value):
        return float(f"{value:.3g}")

    # Each set of rates has a folder of its own, so that a resumed search asks for the same.
    def fedavg(rates):
        name = "fedavg-" + "-".join(map(str, rates))
        return scores(config, [{}], rates, folder / name, data_dir)["FedAvg"].to_dict()

    plain = fedavg([rate(guess / step), rate(guess), rate(guess * step)])
    for _ in range(MOST_SEARCH_STEPS):
        best = max(plain, key=plain.get)
        if min(plain) < best < max(plain):
            break
        plain |= fedavg([rate(best / step if best == min(plain) else best * step)])
    best = max(plain, key=plain.get)
    rates = [rate(best * multiple) for multiple in MULTIPLES]
    plain |= fedavg([lr for lr in rates if lr not in plain])
    arms = [
        {"name": "controller", "controller": "default"},
        {"strategy": "fedprox", "proximal-mu": FIXED_MU},
    ]
    others = scores(config, arms, rates, folder / "others", data_dir).unstack("arm")
    for multiple, lr in zip(MULTIPLES, rates, strict=True):
        loss, controller = plain[best] - plain[lr], others["controller"][lr]
        diverged = loss > DIVERGED_BELOW
        margin = controller - (plain[best] if diverged else plain[lr])
        yield {
            "Setting": "{}, {}, E={}".format(*setting)
            + (" (tuned)" if setting in TUNED_ON else ""),
            "lr": f"{lr:g} ({multiple}x)",
            "FedAvg is": "diverged"
            if diverged
            else "healthy"
            if loss <= HEALTHY_WITHIN
            else "degraded",
            "FedAvg": plain[lr],
            "Best mu": others.drop(columns="controller").loc[lr].max(),
            "Controller": controller,
            "Margin": margin,
            "Met": "yes" if margin >= (-2 if diverged else -1) else "**no**",
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data-dir")
    parser.add_argument("--model", choices=MODELS, action="append", help="only this model")
    arguments = parser.parse_args()
    rows = []
    for setting in itertools.product(arguments.model or MODELS, ("near-IID", "skewed"), (1, 10)):
        for row in measure(setting, arguments.out, arguments.data_dir):
            if not rows:
                print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
            rows.append(row)
            cells = (f"{v:.1f}" if isinstance(v, float) else v for v in row.values())
            print("| " + " | ".join(cells) + " |", flush=True)
    table = pd.DataFrame(rows)
    for name, part in (
        ("All", table),
        ("Held-out", table[~table["Setting"].str.contains("tuned")]),
    ):
        means = ", ".join(f"{c} {part[c].mean():.1f}" for c in ("FedAvg", "Best mu", "Controller"))
        print(f"\n{name} cells: {(part['Met'] == 'yes').sum()} of {len(part)} met. Means: {means}")


if __name__ == "__main__":
    main()
