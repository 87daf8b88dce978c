"""`auto` around Flower's DP wrapper, beside tuned DP-FedAvg at the same epsilon. 3 CPU-minutes.

Fashion-MNIST at 14 x 14 pixels, an MLP with 32 hidden units, and 1,000 clients of 50 rows whose
classes follow Dirichlet(0.1). Each of 100 rounds trains 50 of them for one epoch. Every arm climbs
to its best learning rate and clipping norm on 10,000 validation rows, and is then scored on the
test rows with other seeds, as the mean over the last ten rounds.

Usage: python benchmarks/private_auto.py [--data-dir DIR] [--noise Z ...]
"""

import argparse
import functools
import gzip
import logging
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg

from unbitrium_flwr import DriftController, LegacyDriftStrategy

CLIENTS, ROWS, COHORT, BATCH, ROUNDS, HIDDEN = 1000, 50, 50, 10, 100, 32
TUNING_SEED, SEEDS = 0, (1, 2, 3, 4, 5)
SHAPES = ((196, HIDDEN), (1, HIDDEN), (HIDDEN, 10), (1, 10))
SIZES = [rows * columns for rows, columns in SHAPES]


def read(folder, split):
    def values(kind, offset):
        return np.frombuffer(
            gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes()), "u1", offset=offset
        )

    images = values("images-idx3", 16).reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4), dtype="f4")
    return (images.reshape(-1, 196) - 73) / 90, values("labels-idx1", 8)


def layers(model):
    parts = np.split(model, np.cumsum(SIZES)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, SHAPES, strict=True)]


def mean_update(model, inputs, labels, lr, clip):
    """Train a whole cohort at once, clip each update as `fixedclipping_mod` does, and average.

    A client's first layer moves by -inputs.T @ back, so only `back` is kept for each client.
    """
    w1, b1, w2, b2 = layers(model)
    first, gram = inputs @ w1 + b1, inputs @ inputs.swapaxes(1, 2) + 1
    back = np.zeros_like(first)
    dw2, db2 = (np.zeros((len(inputs), *shape), "f4") for shape in SHAPES[2:])
    for row in range(0, ROWS, BATCH):
        batch = np.s_[:, row : row + BATCH]
        hidden = np.maximum(first[batch] - gram[batch] @ back, 0)
        logits = hidden @ (w2 + dw2) + b2 + db2
        error = np.exp(logits - logits.max(axis=2, keepdims=True))
        error = error / error.sum(axis=2, keepdims=True) - np.eye(10, dtype="f4")[labels[batch]]
        error *= lr / BATCH
        back[batch] = error @ (w2 + dw2).swapaxes(1, 2) * (hidden > 0)
        dw2 -= hidden.swapaxes(1, 2) @ error
        db2 -= error.sum(axis=1, keepdims=True)
    squares = sum(a.sum(axis=(1, 2), keepdims=True) for a in (gram @ back * back, dw2**2, db2**2))
    shares = clip / np.maximum(np.sqrt(squares), clip) / len(inputs)
    back = (shares * back).reshape(-1, HIDDEN)
    parts = -inputs.reshape(-1, 196).T @ back, -back.sum(axis=0)
    parts += (shares * dw2).sum(axis=0), (shares * db2).sum(axis=0)
    return np.concatenate(parts, axis=None)


def accuracy(model, inputs, labels):
    w1, b1, w2, b2 = layers(model)
    return 100 * np.mean((np.maximum(inputs @ w1 + b1, 0) @ w2 + b2).argmax(axis=1) == labels)


def run(train, scored, arm, noise, lr, clip, seed):
    rng = np.random.default_rng(seed)
    np.random.seed(seed)  # noqa: NPY002 - Flower's noise comes from there
    by_class = [np.flatnonzero(train[1] == label) for label in range(10)]
    counts = rng.multinomial(ROWS, rng.dirichlet(np.full(10, 0.1), CLIENTS))
    classes = np.array([np.repeat(range(10), own) for own in counts])
    rows = np.zeros_like(classes)
    for label, members in enumerate(by_class):
        rows[classes == label] = rng.choice(members, counts[:, label].sum())
    start = [rng.normal(size=r * c) * (r > 1) * (2 / r) ** 0.5 for r, c in SHAPES]
    parameters = ndarrays_to_parameters([np.concatenate(start).astype("f4")])
    proxies = [SimpleNamespace(cid=str(client)) for client in range(COHORT)]
    manager = SimpleNamespace(num_available=lambda: COHORT, sample=lambda **_: proxies)

    strategy = DifferentialPrivacyClientSideFixedClipping(FedAvg(), noise, clip, COHORT)
    if arm == "auto":
        strategy = LegacyDriftStrategy(strategy, controller=DriftController.auto())
    scores = []
    for number in range(1, ROUNDS + 1):
        instructions = strategy.configure_fit(number, parameters, manager)
        cohort = rng.permuted(rows[rng.choice(CLIENTS, COHORT, replace=False)], axis=1)
        if instructions:
            ins = instructions[0][1]
            (sent,) = parameters_to_ndarrays(ins.parameters)
            rate = lr * ins.config.get("lr-scale", 1.0)
            update = mean_update(sent, train[0][cohort], train[1][cohort], rate, clip)
            # Every reply holds the mean, as under secure aggregation.
            mean = ndarrays_to_parameters([sent + update])
            results = [(proxy, FitRes(Status(Code.OK, ""), mean, ROWS, {})) for proxy in proxies]
            parameters = strategy.aggregate_fit(number, results, [])[0] or parameters
        if number > ROUNDS - 10:
            scores.append(accuracy(parameters_to_ndarrays(parameters)[0], *scored))
    return np.mean(scores)


def climb(score, point):
    """Double or halve the rate or the norm for as long as that helps."""
    while True:
        lr, clip = point
        around = [point, (lr * 2, clip), (lr / 2, clip), (lr, clip * 2), (lr, clip / 2)]
        if (best := max(around, key=lambda values: score(*values))) == point:
            return point
        point = best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--noise", type=float, nargs="+", default=[0.1, 1.0, 3.0])
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    (inputs, labels), test = read(arguments.data_dir, "train"), read(arguments.data_dir, "t10k")
    train, validation = (inputs[:50_000], labels[:50_000]), (inputs[50_000:], labels[50_000:])

    print("| Noise | Arm | lr | Clipping norm | Accuracy | Gain, by seed |\n" + "|---" * 6 + "|")
    for noise in arguments.noise:

        def tuned(arm, first, noise=noise):
            trial = functools.partial(run, train, validation, arm, noise, seed=TUNING_SEED)
            return climb(functools.cache(trial), first)

        best = tuned("fedavg", (0.05, 0.8))
        arms = {
            "DP-FedAvg, tuned": ("fedavg", best),
            "auto, with those settings": ("auto", best),
            "auto, tuned": ("auto", tuned("auto", best)),
        }
        scores = {
            (arm, point): np.array([run(train, test, arm, noise, *point, seed) for seed in SEEDS])
            for arm, point in set(arms.values())
        }
        for title, key in arms.items():
            gains = scores[key] - scores["fedavg", best]
            cells = [noise, title, *key[1], f"{scores[key].mean():.1f}"]
            cells.append(f"{gains.mean():+.1f} ({gains.min():+.1f} to {gains.max():+.1f})")
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    print(f"\n{time.process_time():.0f} CPU-seconds")


if __name__ == "__main__":
    main()
