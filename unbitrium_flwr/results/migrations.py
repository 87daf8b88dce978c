"""Read a manifest of an earlier version as one of today's. The runs' own files never change."""

from typing import Any

VERSION = 2

_DEFAULTS_OF_VERSION_1 = {
    "strategy": "fedavg",
    "proximal-mu": 0.01,
    "controller": "off",
    "early-stopping": True,
    "min-clients": 4,
    "num-server-rounds": 10,
    "local-epochs": 2,
    "lr": 0.1,
    "lr-decay": 1.0,
    "momentum": 0.0,
    "weight-decay": 0.0,
    "batch-size": 16,
    "eval-every": 1,
    "num-clients": 0,
    "fraction-train": 0.5,
    "stragglers": 0.0,
    "drop-stragglers": False,
    "model": "mlp",
    "dataset": "digits",
    "partitioner": "auto",
    "partitioner-options": {},
    "mixture": "geographic",
    "client-sizes": "equal",
    "use-all-rows": False,
    "with-replacement": False,
    "min-client-size": 1,
    "seed": 0,
}


def migrate(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the manifest's content as today's version has it."""
    if version < 2:
        runs = [run | {"unused": _unused_in_version_1(run["settings"])} for run in manifest["runs"]]
        manifest = manifest | {"runs": runs, "defaults": _DEFAULTS_OF_VERSION_1, "shelved": []}
    return manifest


def _unused_in_version_1(settings: dict[str, Any]) -> list[str]:
    split = settings["partitioner"]
    if split == "auto":
        generated = settings["dataset"].partition(":")[0] == "synthetic"
        split = "natural" if generated else "modm"
    unused = []
    if settings["strategy"] != "fedprox":
        unused += ["proximal-mu"]
    if split != "modm":
        unused += ["mixture", "client-sizes", "use-all-rows", "with-replacement", "min-client-size"]
    if split in ("modm", "natural"):
        unused += ["partitioner-options"]
    return unused
