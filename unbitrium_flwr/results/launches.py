"""The versions and hardware with which runs were made."""

import os
import platform
import re
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

_LIBRARIES = ("unbitrium-flwr", "flwr", "flwr-datasets", "ray", "torch", "torchvision", "numpy")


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
