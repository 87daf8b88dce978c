"""`manifest.json`: the runs that a results folder holds, and what they ran on."""

import hashlib
import json
import os
import platform
import re
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from unbitrium_flwr.app.files import read_json, write_json
from unbitrium_flwr.app.settings import Host, RunSettings
from unbitrium_flwr.app.store import RunStore

FORMAT, VERSION = "unbitrium-flwr-results", 1
MANIFEST_FILE = "manifest.json"
# Held by the ServerApp, which may outlive the command that launched it.
WRITER_LOCK = ".writer.lock"
_LIBRARIES = ("unbitrium-flwr", "flwr", "flwr-datasets", "ray", "torch", "torchvision", "numpy")


class PlannedRun(BaseModel, frozen=True):
    """One arm with one seed, at one point (`cell`) of the sweep."""

    arm: str
    cell: dict[str, Any] = {}
    settings: RunSettings

    @property
    def label(self) -> str:
        """The run's name for people."""
        swept = [f"{key}={value}" for key, value in self.cell.items()]
        return ", ".join([self.arm, *swept, f"seed {self.settings.seed}"])

    def store(self, out: Path) -> RunStore:
        """Return the run's own folder, whose name is safe whatever the arm is called."""
        identity = json.dumps([self.arm, self.cell, self.settings.seed], sort_keys=True)
        slug = re.sub(r"[^a-z0-9.]+", "-", self.arm.lower())[:40].strip("-.") or "arm"
        digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
        return RunStore(out / "runs" / f"{slug}-seed{self.settings.seed}-{digest}")


class Manifest(BaseModel):
    """The resolved config of a study or a single run."""

    format: str = FORMAT
    version: int = VERSION
    title: str
    baseline: str
    target_accuracy: float | None = None
    host: Host
    runs: list[PlannedRun]
    launches: list[dict[str, Any]] = Field(default_factory=list)

    @classmethod
    def read(cls, out: Path) -> "Manifest":
        """Read the manifest of a results folder."""
        path = out / MANIFEST_FILE
        if not path.is_file():
            raise FileNotFoundError(f"{out} holds no results: it has no {MANIFEST_FILE}")
        stored = read_json(path)
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(f"{path} was not written by unbitrium-flwr; choose another folder")
        if stored["version"] > VERSION:
            raise ValueError(f"{path} has format version {stored['version']}; upgrade to read it")
        return cls.model_validate(stored)

    def write(self, out: Path) -> None:
        """Store the manifest."""
        write_json(out / MANIFEST_FILE, self.model_dump(mode="json"))

    def check_against(self, out: Path) -> None:
        """Refuse to drop or change a run that the folder holds, and take over its launches."""
        if (out / MANIFEST_FILE).exists():
            stored = Manifest.read(out)
            wanted = {run.store(out).folder: run for run in self.runs}
            for run in stored.runs:
                if (store := run.store(out)).has_results():
                    _refuse_change(out, run, wanted.get(store.folder))
            self.launches = stored.launches
        elif other := next((p for p in out.glob("[!.]*") if p.stem != MANIFEST_FILE), None):
            raise ValueError(f"{out} holds other files, such as {other.name}; choose a new folder")


def _refuse_change(out: Path, stored: PlannedRun, wanted: PlannedRun | None) -> None:
    remedy = "Only seeds, arms and sweep values can be added; for anything else, use a new folder."
    if wanted is None:
        raise ValueError(f"{out} holds the run '{stored.label}', which this config lacks. {remedy}")
    before, after = stored.settings.model_dump(), wanted.settings.model_dump()
    changes = [f"{k} was {before[k]!r}, now {after[k]!r}" for k in before if before[k] != after[k]]
    if changes:
        raise ValueError(f"{out} holds '{stored.label}', where {'; '.join(changes)}. {remedy}")


def describe_launch(workers: int, device: str, data_fingerprints: dict[str, str]) -> dict[str, Any]:
    """Return the versions and hardware in use, for `Manifest.launches`."""
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "hardware": {
            "platform": platform.platform(),
            "processor": _processor(),
            "cpus": os.cpu_count(),
            "device": device,
            "workers": workers,
        },
        "data": data_fingerprints,
    }


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return named[1] if named else platform.processor() or platform.machine()
