"""Call a model on a tensor or on a dict of them."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


def call_model(model: nn.Module, inputs: Any, weights: Mapping[str, Tensor] | None = None) -> Any:
    """Return the outputs; of a Hugging Face model, the logits."""
    as_keywords = isinstance(inputs, dict) and _takes_keywords(type(model).forward, tuple(inputs))
    arguments, keywords = ((), inputs) if as_keywords else ((inputs,), {})
    if weights is None:
        outputs = model(*arguments, **keywords)
    else:
        outputs = torch.func.functional_call(model, dict(weights), arguments, keywords)
    return getattr(outputs, "logits", outputs)


@cache
def _takes_keywords(forward: Callable[..., Any], keys: tuple[str, ...]) -> bool:
    try:
        inspect.signature(forward).bind(None, **dict.fromkeys(keys))
    except TypeError:
        return False
    return True
