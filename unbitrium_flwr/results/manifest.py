"""`manifest.json`: the runs that a results folder holds, and what they ran on."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from unbitrium_flwr.results.files import read_json, write_json
from unbitrium_flwr.results.store import RunStore

FORMAT, VERSION = "unbitrium-flwr-results", 1
MANIFEST_FILE = "manifest.json"
# Held by the ServerApp, which may outlive the command that launched it.
WRITER_LOCK = ".writer.lock"


@dataclass(frozen=True)
class PlannedRun:
    """One arm with one seed, at one point (`cell`) of the sweep."""

    arm: str
    settings: dict[str, Any] = field(default_factory=dict)
    cell: dict[str, Any] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        """The run's seed."""
        return self.settings.get("seed", 0)

    @property
    def rounds(self) -> int | None:
        """The number of rounds that are planned, if that is known."""
        return self.settings.get("num-server-rounds")

    @property
    def label(self) -> str:
        """The run's name for people."""
        swept = [f"{key}={value}" for key, value in self.cell.items()]
        return ", ".join([self.arm, *swept, f"seed {self.seed}"])

    def store(self, out: Path) -> RunStore:
        """Return the run's own folder, whose name is safe whatever the arm is called."""
        identity = json.dumps([self.arm, self.cell, self.seed], sort_keys=True)
        slug = re.sub(r"[^a-z0-9.]+", "-", self.arm.lower())[:40].strip("-.") or "arm"
        digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
        return RunStore(out / "runs" / f"{slug}-seed{self.seed}-{digest}")


@dataclass
class Manifest:
    """The resolved config of a study or a single run."""

    title: str
    baseline: str
    runs: list[PlannedRun]
    target_accuracy: float | None = None
    host: dict[str, Any] = field(default_factory=dict)
    launches: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, out: Path) -> "Manifest":
        """Read the manifest of a results folder."""
        path = out / MANIFEST_FILE
        if not path.is_file():
            raise FileNotFoundError(f"{out} holds no results: it has no {MANIFEST_FILE}")
        stored = read_json(path)
        if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
            raise ValueError(f"{path} was not written by unbitrium-flwr; choose another folder")
        if (version := stored.pop("version")) > VERSION:
            raise ValueError(f"{path} has format version {version}; upgrade to read it")
        return cls(**stored | {"runs": [PlannedRun(**run) for run in stored["runs"]]})

    def write(self, out: Path) -> None:
        """Store the manifest."""
        write_json(out / MANIFEST_FILE, {"format": FORMAT, "version": VERSION, **asdict(self)})
