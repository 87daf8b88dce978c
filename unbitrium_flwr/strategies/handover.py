"""Pass screened replies to a strategy that aggregates them itself, and take its model back."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from unbitrium_flwr.metrics import norms, npy
from unbitrium_flwr.strategies.block import cast_values
from unbitrium_flwr.strategies.layout import Layer, SentModel, common_dtype
from unbitrium_flwr.strategies.reply import Reply


def whole_models(
    sent: SentModel, layers: Sequence[Layer], replies: Sequence[Reply], flowers_own: bool
) -> Iterator[dict[str, bytes]]:
    """Yield each reply with all of the model's arrays, in the model's order and in one type.

    Flower's strategies pair arrays by position and compute in the type that they are given,
    which fails on integers and is too coarse in float16. A user's code gets the clients' types.
    """
    dtypes = {name: array.dtype for name, array in sent.arrays.items()}
    dtypes |= {layer.name: common_dtype(replies, index) for index, layer in enumerate(layers)}
    if flowers_own:
        dtypes = {
            name: np.result_type(dtype, np.float32 if dtype.kind in "fc" else np.float64)
            for name, dtype in dtypes.items()
        }
    for reply in replies:
        model = sent.tensors | dict(zip(reply.names, reply.tensors, strict=True))
        yield {name: _as_type(data, dtypes[name]) for name, data in model.items()}


def _as_type(data: bytes, dtype: np.dtype) -> bytes:
    return (
        data if npy.read_header(data).dtype == dtype else npy.encode(npy.view(data).astype(dtype))
    )


def restore(
    sent: SentModel, layers: Sequence[Layer], model: Mapping[str, bytes], flowers_own: bool
) -> dict[str, bytes]:
    """Give a strategy's result the model's types again.

    Raises FloatingPointError if the result is not finite.
    """
    returned = {layer.name: layer for layer in layers}
    restored = dict(model)
    for name, data in model.items():
        layer = returned.get(name)
        if layer is None:
            if flowers_own and name in sent.tensors:
                restored[name] = sent.tensors[name]  # no momentum or noise on what nobody trained
            continue
        try:
            values = npy.view(data)
        except ValueError:
            continue  # a user's own encoding
        if values.shape != layer.shape:
            continue
        base = np.zeros(()) if layer.base is None else sent.arrays[name]
        finite = values
        if values.dtype.kind in "fc" and not np.can_cast(values.dtype, layer.dtype):
            with np.errstate(all="ignore"):
                narrowed = cast_values(values, layer.dtype)
            restored[name] = npy.encode(narrowed)
            finite = narrowed if layer.dtype.kind in "fc" else values
        if not np.isfinite(finite).all() and norms.is_broken(finite, base):
            raise FloatingPointError(f"{name!r} holds NaN or infinite values")
    return restored
