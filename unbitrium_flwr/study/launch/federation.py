"""The size of a study's simulated federation, in the words of Flower's `--federation-config`."""

import math
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unbitrium_flwr.partitioning.checks import suggestion

_FEWEST_NODES = 32  # Flower hands each SuperNode one message per poll.
_WORKERS_PER_GPU = 4
_KEYS = {
    "num-supernodes": int,
    "client-resources-num-cpus": int,
    "client-resources-num-gpus": int | float,
    "init-args-num-cpus": int,
    "init-args-num-gpus": int,
    "init-args-logging-level": str,
    "init-args-log-to-driver": bool,
    "backend": str,
    "verbose": bool,
}


def read_federation_config(text: str | None) -> dict[str, Any]:
    """Read "KEY=VALUE KEY=VALUE", or the TOML file that `text` names.

    >>> read_federation_config("num_supernodes=8 client-resources-num-gpus=0.25")
    {'num-supernodes': 8, 'client-resources-num-gpus': 0.25}
    """
    if text and text.endswith(".toml"):
        lines = Path(text).expanduser().read_text(encoding="utf-8")
    else:
        lines = re.sub(r"\s+(?=[\w-]+=)", "\n", text or "")
    try:
        config = {key.replace("_", "-"): value for key, value in tomllib.loads(lines).items()}
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"federation-config takes KEY=VALUE pairs, not {text!r}") from error
    for key, value in config.items():
        if key not in _KEYS:
            raise ValueError(f"federation-config has no key {key!r}. {suggestion(key, _KEYS)}")
        if not isinstance(value, _KEYS[key]):
            raise ValueError(f"federation-config: {key} cannot be {value!r}")
    return config


def default_federation(cpus: float, gpus: float = 0, workers: int | None = None) -> dict[str, Any]:
    """Give each worker one CPU and a share of a GPU, and enough SuperNodes to keep all busy.

    >>> default_federation(cpus=16, gpus=2)["client-resources-num-gpus"]
    0.25
    >>> default_federation(cpus=16, gpus=2, workers=16)["client-resources-num-gpus"]
    0.125
    """
    config: dict[str, Any] = {
        "num-supernodes": max(_FEWEST_NODES, 2 * int(cpus)),
        "client-resources-num-cpus": 1,
    }
    if gpus:
        per_gpu = math.ceil(workers / gpus) if workers else _WORKERS_PER_GPU
        config["client-resources-num-gpus"] = math.floor(10_000 / per_gpu) / 10_000  # Ray's unit
    return config


def section(config: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the keys under a prefix, as keyword arguments."""
    found = {key.removeprefix(prefix): config[key] for key in config if key.startswith(prefix)}
    return {key.replace("-", "_"): value for key, value in found.items()}
