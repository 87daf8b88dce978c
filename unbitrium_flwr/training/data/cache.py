"""Share one decoded copy of a data set between processes, by memory mapping."""

import json
import os
import shutil
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from unbitrium_flwr.training.data.dataset import Dataset

_ABOUT_FILE = "about.json"


def cache_folder() -> Path:
    """Return the folder for downloads and decoded data. It is safe to delete between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unbitrium-flwr"


def _entry(fingerprint: str) -> Path:
    return cache_folder() / "decoded-v2" / fingerprint


def is_shared(fingerprint: str) -> bool:
    """Say whether this machine holds the data set with that fingerprint."""
    return _entry(fingerprint).is_dir()


def share(dataset: Dataset) -> str:
    """Store the data set under its fingerprint, so that no entry goes stale, and return that."""
    fingerprint = dataset.fingerprint()
    entry, arrays = _entry(fingerprint), dataset.arrays()
    about = {
        "arrays": list(arrays),
        "class-names": dataset.class_names,
        "client-names": dataset.client_names,
        "feature-names": dataset.feature_names,
    }
    text = json.dumps(about)
    if entry.is_dir() and (entry / _ABOUT_FILE).read_text() == text:
        return fingerprint
    entry.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(dir=entry.parent))
    try:
        (staging / _ABOUT_FILE).write_text(text)
        if entry.is_dir():  # Clients or columns were renamed, which changes no fingerprint.
            (staging / _ABOUT_FILE).replace(entry / _ABOUT_FILE)
            open_shared.cache_clear()
            return fingerprint
        for number, array in enumerate(arrays.values()):
            np.save(staging / f"{number}.npy", array, allow_pickle=False)
        staging.rename(entry)
    except OSError:
        if not entry.is_dir():  # Otherwise another process stored it first.
            raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return fingerprint


@lru_cache(maxsize=64)
def open_shared(fingerprint: str) -> Dataset:
    """Map a stored data set into memory."""
    entry = _entry(fingerprint)
    about = json.loads((entry / _ABOUT_FILE).read_text())
    fields: dict[str, Any] = {}
    for number, name in enumerate(about["arrays"]):
        array = np.asarray(np.load(entry / f"{number}.npy", mmap_mode="r"))
        field, in_dict, key = name.partition(".")
        fields[field] = fields.get(field, {}) | {key: array} if in_dict else array
    names = {key.replace("-", "_"): value for key, value in about.items() if key != "arrays"}
    return Dataset(**names, **fields)
