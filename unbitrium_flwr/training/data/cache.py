"""Share one decoded copy of a data set between processes, by memory mapping."""

import json
import os
import shutil
import tempfile
from functools import lru_cache
from pathlib import Path

import numpy as np

from unbitrium_flwr.training.data.dataset import Dataset

_NAMES_FILE = "class-names.json"


def cache_folder() -> Path:
    """Return the folder for downloads and decoded data. It is safe to delete between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unbitrium-flwr"


def _entry(fingerprint: str) -> Path:
    return cache_folder() / "decoded-v1" / fingerprint


def is_shared(fingerprint: str) -> bool:
    """Say whether this machine holds the data set with that fingerprint."""
    return _entry(fingerprint).is_dir()


def share(dataset: Dataset) -> str:
    """Store the data set under its fingerprint, so that no entry goes stale, and return that."""
    fingerprint = dataset.fingerprint()
    if is_shared(fingerprint):
        return fingerprint
    entry = _entry(fingerprint)
    entry.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(dir=entry.parent))
    try:
        for name, array in dataset.arrays().items():
            np.save(staging / f"{name}.npy", array, allow_pickle=False)
        (staging / _NAMES_FILE).write_text(json.dumps(dataset.class_names))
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
    arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in entry.glob("*.npy")}
    return Dataset(class_names=json.loads((entry / _NAMES_FILE).read_text()), **arrays)
