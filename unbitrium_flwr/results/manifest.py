"""`manifest.json`: the runs that a results folder holds, and what they ran on."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from unbitrium_flwr.results.files import read_json, write_json
from unbitrium_flwr.results.launches import refuse_other_device
from unbitrium_flwr.results.migrations import VERSION, migrate
from unbitrium_flwr.results.store import RunStore

FORMAT = "unbitrium-flwr-results"
MANIFEST_FILE = "manifest.json"
ROUNDS_KEY = "num-server-rounds"
# Held by the ServerApp, which may outlive the command that launched it.
WRITER_LOCK = ".writer.lock"


@dataclass(frozen=True)
class PlannedRun:
    """One arm with one seed, at one point of the sweep (`cell`) and of its own grid (`tuned`)."""

    arm: str
    settings: dict[str, Any] = field(default_factory=dict)
    cell: dict[str, Any] = field(default_factory=dict)
    tuned: dict[str, Any] = field(default_factory=dict)
    # The settings that the config names; None if that is unknown.
    given: list[str] | None = field(default=None, compare=False)
    unused: list[str] = field(default_factory=list)  # The settings that mean nothing to this run.
    folder: str = ""  # Under `runs/`, where it is not the usual one: a renamed arm keeps its own.

    def __post_init__(self) -> None:
        if self.folder and not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", self.folder):
            raise ValueError(f"{self.folder!r} is not the name of a run's folder")

    @property
    def seed(self) -> int:
        """The run's seed."""
        return self.settings.get("seed", 0)

    @property
    def rounds(self) -> int | None:
        """The number of rounds that are planned, if that is known."""
        return self.settings.get(ROUNDS_KEY)

    @property
    def is_reference(self) -> bool:
        """Whether the run only shows what the same rows give without skew."""
        return bool(self.settings.get("reference"))

    @property
    def label(self) -> str:
        """The run's name for people."""
        chosen = [f"{key}={value}" for key, value in (self.cell | self.tuned).items()]
        return ", ".join([self.arm, *chosen, f"seed {self.seed}"])

    @property
    def place(self) -> str:
        """The run's place in its study, which no other run there has."""
        return json.dumps([self.arm, self.cell | self.tuned, self.seed], sort_keys=True)

    @property
    def folder_name(self) -> str:
        """The name of the run's folder, which is safe whatever the arm is called."""
        if self.folder:
            return self.folder
        slug = re.sub(r"[^a-z0-9.]+", "-", self.arm.lower())[:40].strip("-.") or "arm"
        return f"{slug}-seed{self.seed}-{hashlib.sha256(self.place.encode()).hexdigest()[:10]}"

    def store(self, out: Path) -> RunStore:
        """Return the run's own folder."""
        return RunStore(out / "runs" / self.folder_name)

    def is_done(self, out: Path) -> bool:
        """Say whether the run has all its planned rounds, or stopped early."""
        outcome = self.store(out).outcome()
        if outcome["status"] == "finished":
            return outcome["rounds"] >= (self.rounds or 0)
        return outcome["status"] == "stopped"


@dataclass
class Manifest:
    """The resolved config of a study or a single run, or the one run of a deployment."""

    title: str
    baseline: str
    runs: list[PlannedRun]  # With every seed of every grid point; `tuning` says which are made.
    kind: Literal["study", "deployment"] = "study"
    target_accuracy: float | None = None
    last_rounds: int = 1
    tuning_seeds: list[int] = field(default_factory=list)
    trackers: list[str] = field(default_factory=list)
    host: dict[str, Any] = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)  # Fingerprints, as of the last launch.
    launches: list[dict[str, Any]] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)  # Those of the folder's first release.
    shelved: list[PlannedRun] = field(default_factory=list)  # Stored, but no longer in the config.

    @classmethod
    def read(cls, out: Path) -> Manifest:
        """Read the manifest of a results folder, of any version up to today's."""
        path = out / MANIFEST_FILE
        if not path.is_file():
            raise FileNotFoundError(f"{out} holds no results: it has no {MANIFEST_FILE}")
        stored = read_json(path)
        if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
            raise ValueError(f"{path} was not written by unbitrium-flwr; choose another folder")
        try:
            if (version := stored.pop("version")) > VERSION:
                raise ValueError(f"{path} has format version {version}; upgrade to read it")
            stored = migrate(stored, version)
            for key in ("runs", "shelved"):
                stored[key] = [PlannedRun(**run) for run in stored[key]]
            return cls(**stored)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error

    def write(self, out: Path) -> None:
        """Store the manifest."""
        runs = {"runs": list(map(vars, self.runs)), "shelved": list(map(vars, self.shelved))}
        write_json(out / MANIFEST_FILE, {"format": FORMAT, "version": VERSION} | vars(self) | runs)

    def record_launch(self, launch: dict[str, Any], out: Path) -> None:
        """Store what `describe_launch` returned, unless the kind of device changed unasked."""
        stored = any(run.store(out).has_results() for run in self.runs)
        if self.launches and stored and self.host.get("device") == "auto":
            refuse_other_device(self.launches[-1], launch, out)
        self.launches.append(launch)
        self.write(out)
