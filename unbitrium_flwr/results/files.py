"""Write files so that a crash or a full disk leaves the old content or the new, never a mix."""

import base64
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from filelock import FileLock, Timeout
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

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
    """Store records of every kind as one safetensors file."""
    layout: dict[str, Any] = {
        "arrays": {key: list(record) for key, record in records.array_records.items()},
        "configs": {key: dict(record) for key, record in records.config_records.items()},
        "metrics": {key: dict(record) for key, record in records.metric_records.items()},
    }
    tensors = {
        f"{key}/{name}": npy.view(array.data)
        for key, record in records.array_records.items()
        for name, array in record.items()
    }
    layout["crc32"] = _tensors_checksum(tensors.values())
    write_tensors(path, tensors, {"layout": json.dumps(layout, default=_bytes_as_json)})


def write_tensors(
    path: Path, tensors: dict[str, Any], metadata: dict[str, str] | None = None
) -> None:
    """Replace a safetensors file in one step."""
    # safetensors writes a buffer as it lies in memory, whatever its strides.
    ordered = {name: t if t.flags.c_contiguous else t.copy() for name, t in tensors.items()}
    replace_file(path, safetensors.numpy.save(ordered, metadata))


def read_tensors(path: Path) -> dict[str, Any]:
    """Read a safetensors file. An error names it."""
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def read_records(path: Path) -> RecordDict:
    """Read what `write_records` stored, with the arrays in their order."""
    with _opened(path) as file:
        layout = json.loads(file.metadata()["layout"])
        arrays = {
            key: {name: file.get_tensor(f"{key}/{name}") for name in names}
            for key, names in layout["arrays"].items()
        }
    checksum = _tensors_checksum(t for tensors in arrays.values() for t in tensors.values())
    if layout.get("crc32", checksum) != checksum:
        raise ValueError(f"{path} is damaged: it differs from what was written")
    records = RecordDict()
    for key, tensors in arrays.items():
        records[key] = ArrayRecord({name: Array(tensor) for name, tensor in tensors.items()})
    for key, values in layout["configs"].items():
        records[key] = ConfigRecord({name: _with_bytes(value) for name, value in values.items()})
    for key, values in layout.get("metrics", {}).items():
        records[key] = MetricRecord(values)
    return records


def _bytes_as_json(value: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(value).decode()}


def _with_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_bytes, value))
    return base64.b64decode(value["base64"]) if isinstance(value, dict) else value


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    path.stat()  # safetensors' own error for a missing file has no `filename`.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _tensors_checksum(tensors: Iterable[Any]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.ravel(), checksum)
    return checksum


def file_checksum(path: Path) -> int:
    """Return the CRC-32 of a file."""
    return zlib.crc32(path.read_bytes())


def json_checksum(value: Any) -> int:
    """Return a CRC-32 that other line ends or spacing in the value's file do not change."""
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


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
