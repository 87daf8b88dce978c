"""From a data set's name to its arrays."""

import difflib
from pathlib import Path

import numpy as np

from unbitrium_flwr.training.data import benchmark_files
from unbitrium_flwr.training.data.cache import cache_folder
from unbitrium_flwr.training.data.dataset import Dataset
from unbitrium_flwr.training.data.synthetic import generate_synthetic, parse_synthetic
from unbitrium_flwr.training.imports import import_function

_NAMED = ("digits", *benchmark_files.BENCHMARKS)
_SYNTHETIC_CLIENTS = 30


def check_dataset_name(name: str) -> str:
    """Return the name, in its usual spelling, if it can be one of a data set."""
    if name.lower() in _NAMED or name.lower().startswith("synthetic:"):
        name = name.lower()
    if name.partition(":")[0] == "synthetic":
        parse_synthetic(name)
    elif name not in _NAMED and ":" not in name:
        close = difflib.get_close_matches(name.lower(), _NAMED, n=1)
        raise ValueError(
            f"unknown data set {name!r}. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"Choose {', '.join(_NAMED)}, synthetic:ALPHA,BETA, hf:NAME or MODULE:FUNCTION"
        )
    return name


def is_generated(name: str) -> bool:
    """Say whether the data depend on the seed and the number of clients."""
    return name.startswith("synthetic:")


def is_import_path(name: str) -> bool:
    """Say whether the name is that of a user's function."""
    return ":" in name and not name.startswith(("synthetic:", "hf:"))


def load_dataset(
    name: str,
    data_dir: str | None = None,
    *,
    code_dir: str = "",
    seed: int = 0,
    num_clients: int = 0,
) -> Dataset:
    """Decode a data set.

    Parameters
    ----------
    name
        "digits", "mnist", "fashion-mnist", "cifar10", "synthetic:ALPHA,BETA", "synthetic:iid",
        "hf:NAME_OR_FOLDER[#LABEL_COLUMN]", or "MODULE:FUNCTION" for a function of `data_dir`.
    data_dir
        A folder that holds the files. Without one they are downloaded to the cache.
    code_dir
        Where to look for MODULE, and for FOLDER if there is no `data_dir`.
    seed, num_clients
        For the Synthetic generator, which makes 30 clients unless told.
    """
    name = check_dataset_name(name)
    if name == "digits":
        return _load_digits()
    if name in benchmark_files.BENCHMARKS:
        if data_dir:
            return benchmark_files.read(name, Path(data_dir).expanduser())
        return benchmark_files.download_and_read(name, cache_folder() / "downloads" / name)
    if is_generated(name):
        return generate_synthetic(parse_synthetic(name), num_clients or _SYNTHETIC_CLIENTS, seed)
    if is_import_path(name):
        return _load_own(name, data_dir, code_dir)
    from unbitrium_flwr.training.data.huggingface import load_huggingface

    source, _, label = name.removeprefix("hf:").partition("#")
    folder = Path(data_dir or code_dir) / source
    return load_huggingface(str(folder) if folder.is_dir() else source, label)


def _load_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = digits.images[:, None] / 16
    held_out = np.arange(len(images)) % 5 == 0
    return Dataset.of(
        (images[~held_out], digits.target[~held_out]), (images[held_out], digits.target[held_out])
    )


def _load_own(path: str, data_dir: str | None, code_dir: str) -> Dataset:
    loaded = import_function(path, code_dir)(data_dir or None)
    match loaded:
        case Dataset():
            return loaded
        case ((train_inputs, train_labels), (test_inputs, test_labels)):
            return Dataset.of((train_inputs, train_labels), (test_inputs, test_labels))
    raise ValueError(
        f"{path} must return ((train_inputs, train_labels), (test_inputs, test_labels)) "
        f"or a Dataset, not {type(loaded).__name__}"
    )
