"""A deployment's results folder: one run, in the format that studies have."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.results import files
from unbitrium_flwr.results.launches import describe_launch
from unbitrium_flwr.results.manifest import MANIFEST_FILE, WRITER_LOCK, Manifest, PlannedRun
from unbitrium_flwr.strategies.flower.records import to_record
from unbitrium_flwr.strategies.screening import Model, SentModel

_VERSION = 1  # of the checkpoint
_RUN = PlannedRun("", folder="deployment")
_PATIENCE = 60.0  # seconds, for another process to finish one write


def stored_defaults(out: Path) -> dict[str, Any]:
    """Return the options' defaults as they were when the folder was begun."""
    if not (out / MANIFEST_FILE).exists():
        return {}
    manifest = Manifest.read(out)
    if manifest.kind != "deployment":
        raise ValueError(f"{out} holds a study; give the deployment a folder of its own")
    return manifest.defaults


class Folder:
    """Of two processes that write here, the one that stores a round first goes on.

    A lock for the whole run would shut out a restart while a ServerApp outlives its SuperLink.
    """

    def __init__(self, out: Path) -> None:
        self.out, self._store = out, _RUN.store(out)
        self._start_file = self._store.folder / "initial-model.safetensors"
        self._stamp: tuple[object, ...] = ()
        self._last_row = -1

    @property
    def has_ended(self) -> bool:
        """Whether the run reached what was then its last round, or was stopped."""
        return self._store.is_finished()

    def read(self) -> tuple[dict[str, Any], RecordDict, list[dict[str, Any]]] | None:
        """Return the checkpoint's values and records, and the rounds' rows, if there is one."""
        store, self._stamp = self._store, self._read_stamp()
        if not store.checkpoint_file.exists():
            if store.has_results():
                raise ValueError(f"{store.checkpoint_file} is missing; choose another folder")
            return None
        records = files.read_records(store.checkpoint_file)
        progress = json.loads(cast(str, records["progress"]["json"]))
        if progress["version"] > _VERSION:
            raise ValueError(f"{store.checkpoint_file} has a newer format; upgrade to read it")
        rows = [row for row in store.rounds() if row["round"] <= progress["round"]]
        numbers = [row["round"] for row in rows if row["round"]]
        if numbers != list(range(1, max(len(numbers) + 1, progress["round"]))):
            raise ValueError(f"{store.rounds_file} is damaged: rounds are missing")
        return progress, records, rows

    def check(self, strategy: str, start: Model | None) -> None:
        """Raise ValueError unless the stored rounds came from this strategy and initial model."""
        stored, given = self._store.inputs()["fingerprints"], _fingerprints(strategy, start or {})
        differences = {
            "strategy": f"the strategy {stored['strategy']}, not {strategy}",
            "model": "a model with other names or shapes",
            "initial model": "other initial weights. To go on with it, start from those, which "
            f"are in {self._start_file}",
        }
        for what in differences if start is not None else ["strategy"]:
            if stored[what] != given[what]:
                raise ValueError(
                    f"{self.out} holds a run of {differences[what]}. For a new run, choose "
                    "another folder."
                )

    def begin(self, strategy: str, start: Model) -> None:
        """Start the run from nothing."""
        with self._writing():
            self._store.begin({"fingerprints": _fingerprints(strategy, start)})
            files.write_tensors(self._start_file, _plain_arrays(start))

    def record_launch(
        self, strategy: str, settings: dict[str, Any], defaults: dict[str, Any]
    ) -> None:
        """Store the settings and versions that the run has from now on."""
        with self._writing():
            manifest = Manifest(self.out.name, strategy, [], "deployment", defaults=defaults)
            if (self.out / MANIFEST_FILE).exists():
                manifest = Manifest.read(self.out)
            manifest.baseline = strategy
            manifest.runs = [PlannedRun(strategy, settings, folder=_RUN.folder)]
            manifest.record_launch(describe_launch(0, "cpu", {}), self.out)

    def rewind(self, last_row: int) -> None:
        """Forget the run's end, and all after a row, such as a line that a full disk cut off."""
        with self._writing():
            self._store.rewind(last_row)
        self._last_row = last_row

    def write_checkpoint(self, values: Mapping[str, Any], records: RecordDict) -> None:
        """Replace the checkpoint in one step."""
        records["progress"] = ConfigRecord({"json": json.dumps({"version": _VERSION, **values})})
        with self._writing():
            files.write_records(self._store.checkpoint_file, records)

    def write_row(self, row: Mapping[str, Any]) -> None:
        """Add the next round's row, or replace the last one."""
        if row["round"] <= self._last_row:
            self.rewind(row["round"] - 1)
        with self._writing():
            self._store.commit(row)
        self._last_row = row["round"]

    def finish(self, model: Model, rounds: int, stop_reason: str | None) -> None:
        """Store the final model."""
        status = "stopped" if stop_reason else "finished"
        arrays = to_record({name: npy.encode(a) for name, a in _plain_arrays(model).items()})
        with self._writing():
            self._store.finish(arrays, {"status": status, "rounds": rounds, "reason": stop_reason})

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self.out.mkdir(parents=True, exist_ok=True)
        with files.exclusive(self.out / WRITER_LOCK, _PATIENCE):
            if self._read_stamp() != self._stamp:
                raise RuntimeError(f"Another run is writing to {self.out}; choose another folder")
            try:
                yield
            finally:
                self._stamp = self._read_stamp()

    def _read_stamp(self) -> tuple[object, ...]:
        checkpoint, rows = (
            path.stat() if path.exists() else None
            for path in (self._store.checkpoint_file, self._store.rounds_file)
        )
        return checkpoint and (checkpoint.st_ino, checkpoint.st_mtime_ns), rows and rows.st_size


def packed(model: Model) -> ArrayRecord:
    """Wrap a model's very bytes, whose type or memory order safetensors might not keep."""
    return to_record({name: npy.encode(np.frombuffer(data, "u1")) for name, data in model.items()})


def unpacked(record: ArrayRecord) -> Model:
    """Undo `packed`."""
    return {name: npy.view(array.data).tobytes() for name, array in record.items()}


def _plain_arrays(model: Model) -> dict[str, np.ndarray]:
    """Return the arrays as safetensors holds them: complex numbers as pairs of real ones."""
    return {
        name: np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array
        for name, array in SentModel(model).arrays.items()
    }


def _fingerprints(strategy: str, start: Model) -> dict[str, str]:
    arrays, values = SentModel(start).arrays, hashlib.sha256()
    for name in sorted(start):
        values.update(npy.encode(arrays[name]) if name in arrays else start[name])
    shapes = sorted((name, arrays[name].shape if name in arrays else ()) for name in start)
    return {
        "strategy": strategy,
        "model": hashlib.sha256(repr(shapes).encode()).hexdigest(),
        "initial model": values.hexdigest(),
    }
