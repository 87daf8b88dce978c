"""One run's folder: its rounds, its checkpoint and its final model."""

import json
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, RecordDict
from numpy.typing import NDArray

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.results import files


class RunStore:
    """A round counts once the checkpoint names it. Whatever lies past it is dropped on resume.

    Rounds are numbered without gaps: from 0, the initial model's score, or from 1.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rounds_file = folder / "rounds.jsonl"
        self.model_file = folder / "model.safetensors"
        self.inputs_file = folder / "inputs.json"
        self.clients_file = folder / "clients.safetensors"
        self.outcome_file = folder / "outcome.json"
        self.checkpoint_file = folder / "checkpoint.safetensors"

    def has_results(self) -> bool:
        """Say whether training has been stored: more than round 0."""
        if self.is_finished():
            return True
        lines = self._lines()
        return len(lines) > 1 or (len(lines) == 1 and b'"round": 1' in lines[0])

    def is_finished(self) -> bool:
        """Say whether the run has ended, at what was then its last round or by stopping early."""
        return self.outcome_file.exists()

    def rounds(self, start: int = 0) -> list[dict[str, Any]]:
        """Return the stored rounds, less the first `start` and a line that was cut off."""
        try:
            return json.loads(b"[%s]" % b",".join(self._lines()[start:]))
        except ValueError as error:
            raise ValueError(f"{self.rounds_file} is damaged: {error}") from error

    def outcome(self) -> dict[str, Any]:
        """Return how the run ended."""
        try:
            return files.read_json(self.outcome_file)
        except FileNotFoundError:
            return {"status": "unfinished"}

    def inputs(self) -> dict[str, Any]:
        """Return the fingerprints of what the run was given, and facts about its data."""
        return files.read_json(self.inputs_file)

    def clients(self) -> dict[str, NDArray[Any]]:
        """Return "label-counts" and, under MoDM, "components". A deployment has neither."""
        return files.read_tensors(self.clients_file) if self.clients_file.exists() else {}

    def changed_input(self, fingerprints: Mapping[str, str]) -> str | None:
        """Name an input of the stored rounds that is another one today."""
        stored = self.inputs()["fingerprints"] if self.has_results() else {}
        return next((what for what in stored if fingerprints.get(what) != stored[what]), None)

    def check_inputs(self, fingerprints: Mapping[str, str]) -> None:
        """Refuse to go on if stored rounds came from other data, clients or code."""
        if what := self.changed_input(fingerprints):
            raise ValueError(f"the {what} changed since {self.folder} was stored; use a new folder")

    def begin(
        self, inputs: Mapping[str, Any], clients: dict[str, NDArray[Any]] | None = None
    ) -> None:
        """Start the run from nothing."""
        self.outcome_file.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        files.write_json(self.inputs_file, inputs)
        if clients:
            files.write_tensors(self.clients_file, clients)

    def checkpoint(self) -> RecordDict | None:
        """Return the last checkpoint, if there is one."""
        if not (self.has_results() and self.checkpoint_file.exists()):
            return None
        return files.read_records(self.checkpoint_file)

    def rewind(self, last_round: int, drop: Collection[str] = ()) -> None:
        """Go on from `last_round`: forget the run's end, later rounds, and its keys in `drop`."""
        self.outcome_file.unlink(missing_ok=True)
        rows = [row for row in self.rounds() if row["round"] <= last_round]
        if rows:
            rows[-1] = {key: value for key, value in rows[-1].items() if key not in drop}
        files.replace_file(self.rounds_file, b"".join(map(_line, rows)))

    def commit(self, row: Mapping[str, Any], checkpoint: RecordDict | None = None) -> None:
        """Store a round: its number under "round", and finite numbers."""
        files.write_durably(self.rounds_file, _line(row), "ab")
        if checkpoint is not None:
            files.write_records(self.checkpoint_file, checkpoint)

    def finish(self, model: ArrayRecord, outcome: Mapping[str, Any]) -> None:
        """Store the final model, and "status", "rounds" and "reason". The checkpoint stays."""
        files.write_tensors(self.model_file, {key: npy.view(a.data) for key, a in model.items()})
        checksums = self.checksums(outcome) | {"model": files.file_checksum(self.model_file)}
        files.write_json(self.outcome_file, {**outcome, "crc32": checksums})

    def checksums(self, outcome: Mapping[str, Any]) -> dict[str, int]:
        """Return the CRC-32 of each file that a report reads, by its stem."""
        contents = {
            self.outcome_file: {key: value for key, value in outcome.items() if key != "crc32"},
            self.rounds_file: self.rounds(),
            self.inputs_file: self.inputs(),
        }
        found = {path.stem: files.json_checksum(value) for path, value in contents.items()}
        if self.clients_file.exists():
            found["clients"] = files.file_checksum(self.clients_file)
        return found

    def write_state(self, client: int, server_round: int, state: RecordDict) -> None:
        """Store a client's state after a round. Earlier ones stay until they are dropped."""
        path = self._state_file(client, server_round)
        path.parent.mkdir(exist_ok=True)
        files.write_records(path, state)

    def read_state(self, client: int, server_round: int) -> RecordDict:
        """Return a client's state as it was after a round."""
        return files.read_records(self._state_file(client, server_round))

    def drop_states(self, states: Iterable[tuple[int, int]]) -> None:
        """Remove the (client, round) states that no checkpoint needs any more."""
        for state in states:
            self._state_file(*state).unlink()

    def _state_file(self, client: int, server_round: int) -> Path:
        return self.folder / "client-states" / f"{client}-{server_round}.safetensors"

    def _lines(self) -> list[bytes]:
        try:
            content = self.rounds_file.read_bytes()
        except FileNotFoundError:
            return []
        return [line for line in content.splitlines(keepends=True) if line.endswith(b"\n")]


def _line(row: Mapping[str, Any]) -> bytes:
    return (json.dumps(row, allow_nan=False) + "\n").encode()
