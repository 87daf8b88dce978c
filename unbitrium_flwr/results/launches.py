"""The versions and hardware with which runs were made."""

import os
import platform
import re
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

LIBRARIES = ("unbitrium-flwr", "flwr", "flwr-datasets", "ray", "torch", "torchvision", "numpy")


def describe_launch(workers: int, device: str, data_fingerprints: dict[str, str]) -> dict[str, Any]:
    """Return the versions and hardware in use, for `Manifest.launches`."""
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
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


def refuse_other_device(earlier: dict[str, Any], launch: dict[str, Any], out: Path) -> None:
    """Raise if two launches differ in their kind of device, and so in how they round."""
    before, now = (_device_kind(one["hardware"]["device"]) for one in (earlier, launch))
    if before != now:
        raise ValueError(
            f"{out} was computed on the device {before}, but this machine chose {now}, which "
            f'rounds differently. Set device = "{before}" to go on as before, or device = "{now}" '
            "to mix the two"
        )


def _device_kind(name: str) -> str:
    """A CUDA device is stored by its product name."""
    return name if name in ("cpu", "mps") else "cuda"
