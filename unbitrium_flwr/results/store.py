"""One run's folder: its rounds, its checkpoint and its final model."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
from flwr.app import ArrayRecord, RecordDict
from numpy.typing import NDArray

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.results import files


class RunStore:
    """A round counts once the checkpoint names it. Whatever lies past it is dropped on resume."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rounds_file = folder / "rounds.jsonl"
        self.model_file = folder / "model.safetensors"
        self._inputs_file = folder / "inputs.json"
        self._clients_file = folder / "clients.safetensors"
        self._outcome_file = folder / "outcome.json"
        self._checkpoint_file = folder / "checkpoint.safetensors"
        self._states_folder = folder / "client-states"

    def has_results(self) -> bool:
        """Say whether training has been stored: more than round 0, the initial model's score."""
        return self.is_finished() or len(self._lines()) > 1

    def is_finished(self) -> bool:
        """Say whether the run has ended, at its last round or by stopping early."""
        return self._outcome_file.exists()

    def rounds(self, start: int = 0) -> list[dict[str, Any]]:
        """Return the stored rounds, from round `start`, without a line that was cut off."""
        try:
            return json.loads(b"[%s]" % b",".join(self._lines()[start:]))
        except ValueError as error:
            raise ValueError(f"{self.rounds_file} is damaged: {error}") from error

    def outcome(self) -> dict[str, Any]:
        """Return how the run ended."""
        return (
            files.read_json(self._outcome_file) if self.is_finished() else {"status": "unfinished"}
        )

    def inputs(self) -> dict[str, Any]:
        """Return the fingerprints of what the run was given, and the class names."""
        return files.read_json(self._inputs_file)

    def clients(self) -> dict[str, NDArray[Any]]:
        """Return "label-counts" and, under MoDM, "components"."""
        return safetensors.numpy.load_file(self._clients_file)

    def check_inputs(self, fingerprints: Mapping[str, str]) -> None:
        """Refuse to go on if stored rounds came from other data, clients or code."""
        if not self.has_results():
            return
        for what, stored in self.inputs()["fingerprints"].items():
            if fingerprints.get(what) != stored:
                raise ValueError(
                    f"the {what} changed since {self.folder} was stored; use a new folder"
                )

    def begin(self, inputs: Mapping[str, Any], clients: dict[str, NDArray[Any]]) -> None:
        """Start the run from nothing."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        files.write_json(self._inputs_file, inputs)
        files.write_tensors(self._clients_file, clients)

    def checkpoint(self) -> RecordDict | None:
        """Return the last checkpoint, if there is one."""
        if not self.has_results():
            return None
        return files.read_records(self._checkpoint_file)

    def rewind(self, last_round: int) -> None:
        """Drop the rounds after `last_round`."""
        files.replace_file(self.rounds_file, b"".join(self._lines()[: last_round + 1]))

    def commit(self, row: Mapping[str, Any], checkpoint: RecordDict) -> None:
        """Store a round."""
        line = json.dumps(row, allow_nan=False) + "\n"
        files.write_durably(self.rounds_file, line.encode(), "ab")
        files.write_records(self._checkpoint_file, checkpoint)

    def finish(self, model: ArrayRecord, outcome: Mapping[str, Any]) -> None:
        """Store the final model, and remove what only resuming needs."""
        files.write_tensors(self.model_file, {key: npy.view(a.data) for key, a in model.items()})
        files.write_json(self._outcome_file, outcome)
        self._checkpoint_file.unlink()
        shutil.rmtree(self._states_folder, ignore_errors=True)

    def write_state(self, client: int, server_round: int, state: RecordDict) -> None:
        """Store a client's state after a round. Earlier ones stay until they are dropped."""
        self._states_folder.mkdir(exist_ok=True)
        files.write_records(self._state_file(client, server_round), state)

    def read_state(self, client: int, server_round: int) -> RecordDict:
        """Return a client's state as it was after a round."""
        return files.read_records(self._state_file(client, server_round))

    def drop_states(self, states: Iterable[tuple[int, int]]) -> None:
        """Remove the (client, round) states that no checkpoint needs any more."""
        for state in states:
            self._state_file(*state).unlink()

    def _state_file(self, client: int, server_round: int) -> Path:
        return self._states_folder / f"{client}-{server_round}.safetensors"

    def _lines(self) -> list[bytes]:
        try:
            content = self.rounds_file.read_bytes()
        except FileNotFoundError:
            return []
        return [line for line in content.splitlines(keepends=True) if line.endswith(b"\n")]
