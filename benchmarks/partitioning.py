"""Time MoDM beside Flower's DirichletPartitioner, from assigning a data set to its first partition.

python benchmarks/partitioning.py
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from datasets import ClassLabel, Dataset, Features, Value, disable_progress_bars
from flwr_datasets.partitioner import DirichletPartitioner, Partitioner

from unbitrium_flwr.partitioning import MoDM

ALPHA = 0.5

# Rows, classes, clients and the form of the labels.
SIDE_BY_SIDE = [
    (1_797, 10, 10, "ClassLabel"),
    (60_000, 10, 100, "ClassLabel"),
    (60_000, 10, 100, "shuffled"),
    (300_000, 62, 500, "strings"),
    (1_000_000, 100, 1_000, "ClassLabel"),
    (1_281_167, 1_000, 10_000, "ClassLabel"),
]
SCALING = [
    (1_000_000, 100, 10_000),
    (10_000_000, 100, 10_000),
    (10_000_000, 100, 100_000),
    (10_000_000, 1_000, 100_000),
]


def make_dataset(rows: int, classes: int, form: str = "ClassLabel") -> Dataset:
    """Return a data set of random labels."""
    labels = np.random.default_rng(0).integers(classes, size=rows)
    if form == "strings":
        names = [f"class {label}" for label in labels]
        return Dataset.from_dict({"label": names}, Features(label=Value("string")))
    dataset = Dataset.from_dict({"label": labels})
    dataset = dataset.cast_column("label", ClassLabel(num_classes=classes))
    return dataset.shuffle(seed=0) if form == "shuffled" else dataset


def best_time(build: Callable[[], Partitioner], dataset: Dataset) -> float:
    """Return the best of five runs, or of as many as start within two seconds."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 2:
        start = time.perf_counter()
        partitioner = build()
        partitioner.dataset = dataset
        partitioner.load_partition(0)
        times.append(time.perf_counter() - start)
    return min(times)


def modm_times(dataset: Dataset, clients: int) -> list[float]:
    """Time MoDM with its defaults, then placing every row."""
    return [
        best_time(partial(MoDM, 1, [1], [ALPHA], clients, use_all_rows=all_rows), dataset)
        for all_rows in (False, True)
    ]


def main() -> None:
    """Print both tables."""
    print("| Rows | Classes | Clients | Labels | Flower | MoDM | Ratio | MoDM, all rows | Ratio |")
    print("|---:|---:|---:|---|---:|---:|---:|---:|---:|")
    for rows, classes, clients, form in SIDE_BY_SIDE:
        dataset = make_dataset(rows, classes, form)
        # With no minimum size, Flower never has to draw again.
        peer = best_time(partial(DirichletPartitioner, clients, "label", ALPHA, 0), dataset)
        ours = " | ".join(f"{t:.4f} s | {peer / t:.0f}x" for t in modm_times(dataset, clients))
        print(f"| {rows:,} | {classes:,} | {clients:,} | {form} | {peer:.3f} s | {ours} |")
    print("\n| Rows | Classes | Clients | MoDM | MoDM, all rows | ns per (N + K*C) |")
    print("|---:|---:|---:|---:|---:|---:|")
    for rows, classes, clients in SCALING:
        default, all_rows = modm_times(make_dataset(rows, classes), clients)
        print(
            f"| {rows:,} | {classes:,} | {clients:,} | {default:.2f} s | {all_rows:.2f} s "
            f"| {1e9 * default / (rows + clients * classes):.0f} |"
        )


if __name__ == "__main__":
    disable_progress_bars()
    main()
