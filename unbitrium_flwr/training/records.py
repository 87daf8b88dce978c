"""Move tensors in and out of Flower's records."""

from collections.abc import Mapping

import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

from unbitrium_flwr.strategies.flower.records import view_array


def to_tensors(record: ArrayRecord, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Copy a record's arrays into tensors."""
    return {name: torch.tensor(view_array(array), device=device) for name, array in record.items()}


def to_record(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    """Copy tensors of any device and memory format into a record; bfloat16 as float32."""
    return ArrayRecord({name: _to_array(tensor) for name, tensor in tensors.items()})


def _to_array(tensor: Tensor) -> Array:
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return Array(tensor.contiguous().numpy(force=True))
