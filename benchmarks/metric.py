"""Time ClientDriftNorm against the loops that people write by hand.

Run `python benchmarks/metric.py`; it needs torch. Every side computes relative drift from the
same input, taking turns, and the best time of each counts. The hand-written ways are spared all
checks, and are given the names of the trained parameters.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from models import MODELS, random_model
from timing import best_times

from unbitrium_flwr.metrics import ClientDriftNorm


def numpy_loop(client: Mapping, base: Mapping, names: list[str], read: Callable) -> float:
    drift = size = 0.0
    for name in names:
        start = read(base[name])
        drift += float(np.linalg.norm(read(client[name]) - start)) ** 2
        size += float(np.linalg.norm(start)) ** 2
    return math.sqrt(drift / size)


def torch_loop(client: Mapping, base: Mapping, names: list[str]) -> float:
    drift = sum((client[name] - base[name]).norm().item() ** 2 for name in names)
    return math.sqrt(drift / sum(base[name].norm().item() ** 2 for name in names))


def torch_flat(client: Mapping, base: Mapping, names: list[str]) -> float:
    ours, start = (torch.cat([model[n].flatten() for n in names]) for model in (client, base))
    return ((ours - start).norm() / start.norm()).item()


INPUTS = {
    "NumPy arrays": (dict, [partial(numpy_loop, read=np.asarray)]),
    "State dict": (lambda m: {k: torch.tensor(a) for k, a in m.items()}, [torch_loop, torch_flat]),
    "ArrayRecord": (
        lambda m: ArrayRecord({k: Array(a) for k, a in m.items()}),
        [partial(numpy_loop, read=Array.numpy)],
    ),
}


def main() -> None:
    metric = ClientDriftNorm(normalize=True)
    print("| Model | Input | Best by hand (ms) | ClientDriftNorm (ms) | Speed-up |")
    print("|---|---|--:|--:|--:|")
    for model in MODELS:
        base = random_model(model)
        client = {key: np.asarray(array * 1.01, array.dtype) for key, array in base.items()}
        names = [key for key in base if "running" not in key and "tracked" not in key]
        for form, (convert, by_hand) in INPUTS.items():
            pair = convert(client), convert(base)
            runs = [partial(metric.compute, *pair), *(partial(f, *pair, names) for f in by_hand)]
            drifts = [run() for run in runs]
            if not math.isclose(min(drifts), max(drifts), rel_tol=0.05):  # torch sums in float32
                raise RuntimeError(f"The ways disagree on {model}, {form}: {drifts}")
            ours, *others = best_times(runs)
            best = min(others)
            print(f"| {model} | {form} | {best * 1e3:.3f} | {ours * 1e3:.3f} | {best / ours:.2f} |")


if __name__ == "__main__":
    main()
