"""Seed the global generators that users' code draws from."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

# The generators belong to the process, and a server carries out many runs in threads.
_generators = threading.RLock()


@contextmanager
def seeded(rng: np.random.Generator) -> Iterator[None]:
    """Within the block, Python's, NumPy's and torch's generators follow from one draw of `rng`."""
    seed = int(rng.integers(2**63))
    with _generators:
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))  # noqa: NPY002
        # Another thread may be halfway through importing torch.
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            generator.manual_seed(seed)
            _seed_accelerators(seed)
        yield


@contextmanager
def drawing_aside(device: torch.device, number: int) -> Iterator[None]:
    """Within the block torch draws from side stream `number`, and then goes on where it was."""
    import torch

    kind, devices = ("cuda", []) if device.type == "cpu" else (device.type, [device])
    with torch.random.fork_rng(devices, device_type=kind):
        torch.default_generator.manual_seed(seed := torch.initial_seed() ^ number)
        if devices:
            _seed_accelerators(seed)
        yield


def _seed_accelerators(seed: int) -> None:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
