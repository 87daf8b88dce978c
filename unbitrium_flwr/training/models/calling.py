"""Call a model on a tensor or on a dict of them."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from unbitrium_flwr._signature import signature


def call_model(
    model: nn.Module,
    inputs: Any,
    weights: Mapping[str, Tensor] | None = None,
    *,
    bfloat16: bool = False,
) -> Any:
    """Return the outputs; of a Hugging Face model, the logits."""
    if bfloat16:
        with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
            return call_model(model, inputs, weights)
    as_keywords = isinstance(inputs, dict) and _takes_keywords(type(model).forward, tuple(inputs))
    arguments, keywords = ((), inputs) if as_keywords else ((inputs,), {})
    if weights is None:
        outputs = model(*arguments, **keywords)
    else:
        outputs = torch.func.functional_call(model, dict(weights), arguments, keywords)
    outputs = getattr(outputs, "logits", outputs)
    # Losses need the precision, and NumPy knows no bfloat16.
    return outputs.float() if getattr(outputs, "dtype", None) == torch.bfloat16 else outputs


@cache
def _takes_keywords(forward: Callable[..., Any], keys: tuple[str, ...]) -> bool:
    try:
        signature(forward).bind(None, **dict.fromkeys(keys))
    except TypeError:
        return False
    return True
