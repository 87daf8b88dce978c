"""Choose the device that a worker trains on."""

import os
from functools import cache

import torch

from unbitrium_flwr.training.local.loop import prepare_process


@cache
def choose_device(choice: str, visible_gpus: str | None) -> torch.device:
    """Return the device, and make this process's work on it repeatable."""
    prepare_process()
    if visible_gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError('device is "cuda", but this worker sees no GPU')
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    return torch.device("cuda")


def device_name(device: torch.device) -> str:
    """Return the device's name for the results."""
    return torch.cuda.get_device_name() if device.type == "cuda" else device.type
