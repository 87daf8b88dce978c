"""From a data set's name to its arrays."""

import difflib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unbitrium_flwr.training.data.cache import cache_folder
from unbitrium_flwr.training.data.dataset import Dataset, Targets
from unbitrium_flwr.training.data.pixels import Pixels, keep_only_pixels_as_bytes
from unbitrium_flwr.training.data.sources import benchmark_files
from unbitrium_flwr.training.data.sources.synthetic import generate_synthetic, parse_synthetic
from unbitrium_flwr.training.imports import import_function

_NAMED = ("digits", *benchmark_files.BENCHMARKS)
_SYNTHETIC_CLIENTS = 30
_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".pq")


def check_dataset_name(name: str) -> str:
    """Return the name, in its usual spelling, if it can be one of a data set."""
    if name.lower() in _NAMED or name.lower().startswith("synthetic:"):
        name = name.lower()
    if name.partition(":")[0] == "synthetic":
        parse_synthetic(name)
    elif name not in _NAMED and ":" not in name and not is_table(name):
        close = difflib.get_close_matches(name.lower(), _NAMED, n=1)
        raise ValueError(
            f"unknown data set {name!r}. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"Choose {', '.join(_NAMED)}, synthetic:ALPHA,BETA, hf:NAME, MODULE:FUNCTION, "
            "or a file that ends in .csv, .tsv or .parquet"
        )
    return name


def is_generated(name: str) -> bool:
    """Say whether the data depend on the seed and the number of clients."""
    return name.startswith("synthetic:")


def is_table(name: str) -> bool:
    """Say whether the name is that of a CSV or Parquet file."""
    return name.lower().endswith(_TABLE_SUFFIXES) and not name.startswith("hf:")


def is_import_path(name: str) -> bool:
    """Say whether the name is that of a user's function."""
    return ":" in name and not name.startswith(("synthetic:", "hf:")) and not is_table(name)


def load_dataset(
    name: str,
    data_dir: str | None = None,
    *,
    code_dir: str = "",
    seed: int = 0,
    num_clients: int = 0,
    targets: Targets = "classes",
    pixels: Pixels = "auto",
    label_column: str = "",
    client_column: str = "",
    split_column: str = "",
    ignore_columns: Sequence[str] = (),
) -> Dataset:
    """Decode a data set.

    Parameters
    ----------
    name
        "digits", "mnist", "fashion-mnist", "cifar10", "synthetic:ALPHA,BETA", "synthetic:iid",
        "hf:NAME_OR_FOLDER[#LABEL_COLUMN]", the path of a CSV or Parquet file, or
        "MODULE:FUNCTION" for a function of `data_dir`.
    data_dir
        A folder that holds the files. Without one they are downloaded to the cache.
    code_dir
        Where to look for MODULE, and for a FOLDER or a file if there is no `data_dir`.
    seed, num_clients
        For the Synthetic generator, which makes 30 clients unless told.
    targets
        What the task takes labels for: "classes", real "values", or "auto" for either.
    pixels
        Which uint8 inputs of one's own are pixels: "auto", all ("uint8"), or "none".
    label_column, client_column, split_column, ignore_columns
        For a table.
    """
    name = check_dataset_name(name)
    if name == "digits":
        data = _load_digits()
    elif name in benchmark_files.BENCHMARKS and data_dir:
        data = benchmark_files.read(name, Path(data_dir).expanduser())
    elif name in benchmark_files.BENCHMARKS:
        data = benchmark_files.download_and_read(name, cache_folder() / "downloads" / name)
    elif is_generated(name):
        data = generate_synthetic(parse_synthetic(name), num_clients or _SYNTHETIC_CLIENTS, seed)
    elif is_table(name):
        from unbitrium_flwr.training.data.sources.table import load_table

        path = Path(data_dir or code_dir).expanduser() / Path(name).expanduser()
        data = load_table(path, targets, label_column, client_column, split_column, ignore_columns)
    elif is_import_path(name):
        data = keep_only_pixels_as_bytes(_load_own(name, data_dir, code_dir, targets), pixels)
    else:
        from unbitrium_flwr.training.data.sources.huggingface import load_huggingface

        source, _, label = name.removeprefix("hf:").partition("#")
        folder = Path(data_dir or code_dir).expanduser() / Path(source).expanduser()
        source = str(folder) if folder.is_dir() else source
        data = load_huggingface(source, label or label_column, targets)
    return data.with_targets(targets)


def _load_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = digits.images[:, None] / 16
    held_out = np.arange(len(images)) % 5 == 0
    return Dataset.of(
        (images[~held_out], digits.target[~held_out]), (images[held_out], digits.target[held_out])
    )


def _load_own(path: str, data_dir: str | None, code_dir: str, targets: Targets) -> Dataset:
    loaded = import_function(path, code_dir)(data_dir or None)
    match loaded:
        case Dataset():
            return loaded
        case ((train_inputs, train_labels), (test_inputs, test_labels)):
            return Dataset.of(
                (train_inputs, train_labels), (test_inputs, test_labels), targets=targets
            )
    raise ValueError(
        f"{path} must return ((train_inputs, train_labels), (test_inputs, test_labels)) "
        f"or a Dataset, not {type(loaded).__name__}"
    )
