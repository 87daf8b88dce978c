"""Turn the forms in which users hold a model into named NumPy arrays."""

import sys
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unbitrium_flwr.metrics import npy


@dataclass
class NamedArrays:
    """A model's arrays, with what its container knew about them."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)
    storage: dict[str, Hashable] = field(default_factory=dict)  # equal for tied weights


def named_arrays(model: Any) -> NamedArrays:
    """Read a torch module, a mapping, an ArrayRecord, Parameters, a list or one array."""
    # Whoever holds a tensor has imported torch already.
    torch = sys.modules.get("torch")
    tensor_types = (torch.Tensor,) if torch else ()
    named = NamedArrays()
    if torch and isinstance(model, torch.nn.Module):
        state = model.state_dict(keep_vars=True)
        model = {name: value for name, value in state.items() if isinstance(value, tensor_types)}
        named.buffers = {n for n, v in model.items() if not isinstance(v, torch.nn.Parameter)}
    elif isinstance(model, (np.ndarray, *tensor_types)):
        model = [model]
    model = getattr(model, "tensors", model)
    if not isinstance(model, Iterable) or isinstance(model, str | bytes):
        raise TypeError(
            "Expected a torch module, a state dict, an ArrayRecord, or a mapping or list of "
            f"arrays, got {type(model).__name__}"
        )
    for key, value in model.items() if isinstance(model, Mapping) else enumerate(model):
        name = str(key)
        try:
            if isinstance(value, tensor_types):
                named.arrays[name], named.storage[name] = _from_tensor(value)
            else:
                named.arrays[name], named.storage[name] = _from_array(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"Cannot read {name!r}: {error}") from None
    return named


def _from_tensor(tensor: Any) -> tuple[np.ndarray, Hashable]:
    storage = (tensor.data_ptr(), tensor.shape, tensor.stride())
    try:
        return tensor.numpy(force=True), storage
    except TypeError:  # NumPy has no bfloat16 or float8
        return tensor.detach().cpu().float().numpy(), storage


def _from_array(value: Any) -> tuple[np.ndarray, Hashable]:
    data = value.data if hasattr(value, "stype") else value
    if isinstance(data, bytes):
        return npy.view(data), object()
    array = np.asarray(value)
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":  # as JAX and Keras hold it
        return array.astype(np.float32), object()
    if array.dtype.kind not in "biufc":
        raise ValueError("it does not hold numbers")
    return array, (array.ctypes.data, array.shape, array.strides)
