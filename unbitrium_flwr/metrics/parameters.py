"""Turn the forms in which users hold a model into named NumPy arrays."""

import sys
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from unbitrium_flwr.metrics import npy

Arrays = dict[str, np.ndarray]
Tensors = dict[str, Any]


def read_model(model: Any) -> tuple[Arrays, Tensors, Collection[str]]:
    """Return a model's arrays, the torch tensors that they came from, and its buffers' names."""
    buffers: Collection[str] = ()
    if type(model) is not dict and type(model) is not list:
        model, buffers = _unwrap(model)
    arrays, tensors = {}, {}
    for key, value in enumerate(model) if type(model) is list else model.items():
        if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
            if isinstance(value, _torch_class("Tensor")):
                tensors[str(key)] = value
            try:
                value = _as_array(value)
            except (ValueError, TypeError, RuntimeError) as error:
                raise ValueError(f"Cannot read {str(key)!r}: {error}") from None
        arrays[str(key)] = value
    return arrays, tensors, buffers


def untied(names: list[str], model: Arrays, tensors: Tensors, other: Arrays) -> list[str]:
    """Drop each name that shares memory with an earlier one, and equals it in `other` too."""
    first_at: dict[Hashable, str] = {}

    def place(name: str) -> Hashable:
        if name in tensors:
            return tensors[name].data_ptr(), tensors[name].shape, tensors[name].stride()
        array = model[name]  # equal bytes may be one object by chance
        return (
            name if type(array.base) is bytes else (array.ctypes.data, array.shape, array.strides)
        )

    return [
        name
        for name in names
        if (first := first_at.setdefault(place(name), name)) == name
        or not np.array_equal(other[first], other[name])
    ]


def _torch_class(name: str) -> Any:
    """Return a class of torch's, or none: whoever holds a tensor has imported torch already."""
    return getattr(sys.modules.get("torch"), name, ())


def _unwrap(model: Any) -> tuple[Mapping[Any, Any] | list[Any], Collection[str]]:
    tensor, nn = _torch_class("Tensor"), _torch_class("nn")
    if nn and isinstance(model, nn.Module):
        state = {n: v for n, v in model.state_dict(keep_vars=True).items() if isinstance(v, tensor)}
        return state, [name for name, value in state.items() if not isinstance(value, nn.Parameter)]
    model = [model] if isinstance(model, (np.ndarray, tensor)) else getattr(model, "tensors", model)
    if not isinstance(model, Iterable) or isinstance(model, str | bytes):
        raise TypeError(
            "Expected a torch module, a state dict, an ArrayRecord, or a mapping or list of "
            f"arrays, got {type(model).__name__}"
        )
    return model if isinstance(model, Mapping) else list(model), ()


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, _torch_class("Tensor")):
        try:
            return value.numpy(force=True)
        except TypeError:  # NumPy has no bfloat16 or float8
            return value.detach().cpu().float().numpy()
    data = value.data if hasattr(value, "stype") else value
    if isinstance(data, bytes):
        return npy.view(data)
    array = np.asarray(value)
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":  # as JAX and Keras hold it
        return array.astype(np.float32)
    if array.dtype.kind not in "biufc":
        raise ValueError("it does not hold numbers")
    return array
