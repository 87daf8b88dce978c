"""Write files so that a crash or a full disk leaves the old content or the new, never a mix."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from filelock import FileLock, Timeout
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from unbitrium_flwr.metrics import npy


def write_durably(path: Path, content: bytes, mode: str) -> None:
    """Write and wait for the disk. An error names the file."""
    try:
        with path.open(mode) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def replace_file(path: Path, content: bytes) -> None:
    """Replace the file in one step."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        write_durably(partial, content, "wb")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Replace a JSON file in one step."""
    replace_file(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> Any:
    """Read a JSON file. An error names it."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def write_records(path: Path, records: RecordDict) -> None:
    """Store ArrayRecords and ConfigRecords as one safetensors file."""
    layout = {
        "arrays": {key: list(record) for key, record in records.array_records.items()},
        "configs": {key: dict(record) for key, record in records.config_records.items()},
    }
    tensors = {
        f"{key}/{name}": npy.view(array.data)
        for key, record in records.array_records.items()
        for name, array in record.items()
    }
    write_tensors(path, tensors, {"layout": json.dumps(layout)})


def write_tensors(
    path: Path, tensors: dict[str, Any], metadata: dict[str, str] | None = None
) -> None:
    """Replace a safetensors file in one step."""
    # safetensors writes a buffer as it lies in memory, whatever its strides.
    ordered = {name: t if t.flags.c_contiguous else t.copy() for name, t in tensors.items()}
    replace_file(path, safetensors.numpy.save(ordered, metadata))


def read_records(path: Path) -> RecordDict:
    """Read what `write_records` stored, with the arrays in their order."""
    records = RecordDict()
    try:
        with safetensors.safe_open(path, "numpy") as file:
            layout = json.loads(file.metadata()["layout"])
            for key, names in layout["arrays"].items():
                records[key] = ArrayRecord({n: Array(file.get_tensor(f"{key}/{n}")) for n in names})
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    for key, values in layout["configs"].items():
        records[key] = ConfigRecord(values)
    return records


@contextmanager
def exclusive(path: Path, patience: float) -> Iterator[None]:
    """Hold a lock that the system releases however the process ends."""
    lock = FileLock(path)
    try:
        lock.acquire(timeout=patience)
    except Timeout:
        raise RuntimeError(
            f"another process is using {path.parent}; let it end, or choose another folder"
        ) from None
    try:
        yield
    finally:
        lock.release()
