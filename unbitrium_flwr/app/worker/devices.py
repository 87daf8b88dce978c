"""Choose the device that a worker trains on."""

import os
import sys
from functools import cache

import torch

from unbitrium_flwr.app.transport.dispatcher import ASSIGN_GPUS
from unbitrium_flwr.training.local.loop import prepare_process


@cache
def choose_device(choice: str, deterministic: bool) -> torch.device:
    """Return the device, and make this process's work on it repeatable."""
    prepare_process()
    if choice == "cpu" or (choice == "auto" and not (_may_use_gpu() and torch.cuda.is_available())):
        return torch.device("cpu")
    if choice == "mps":
        if not torch.backends.mps.is_available():
            raise ValueError('device is "mps", but this worker has no Apple GPU that torch can use')
    elif not _may_use_gpu():
        raise ValueError(f'device is "cuda", but this worker was assigned no GPU. {ASSIGN_GPUS}')
    elif not torch.cuda.is_available():
        raise ValueError('device is "cuda", but this worker sees no GPU')
    else:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.init()  # Its generator is seeded only from now on.
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return torch.device("mps" if choice == "mps" else "cuda")


def _may_use_gpu() -> bool:
    """Under Ray, a GPU that is visible but not assigned may be somebody else's."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return True
    return bool(ray.get_runtime_context().get_assigned_resources().get("GPU"))


def device_name(device: torch.device) -> str:
    """Return the device's name for the results."""
    return torch.cuda.get_device_name() if device.type == "cuda" else device.type
