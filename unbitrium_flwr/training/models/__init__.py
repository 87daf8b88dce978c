"""Build a model by its name, and run any model fast and repeatably."""

from collections.abc import Callable
from typing import Any

from torch import nn

from unbitrium_flwr.training.imports import import_function
from unbitrium_flwr.training.models.built_in import MODELS

__all__ = ["MODELS", "build_model", "model_builder"]


def model_builder(name: str, code_dir: str = "") -> Callable[..., nn.Module]:
    """Find a built-in model, or the user's `module:function(input_shape, num_outputs)`."""
    return MODELS[name] if name in MODELS else import_function(name, code_dir)


def build_model(name: str, input_shape: Any, num_outputs: int, code_dir: str = "") -> nn.Module:
    """Build a model. For a dict of inputs, `input_shape` is a dict of shapes."""
    if name in MODELS and isinstance(input_shape, dict):
        raise ValueError(f"the inputs are a dict, which needs a model of your own, not {name}")
    model = model_builder(name, code_dir)(input_shape, num_outputs)
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} must return a torch.nn.Module, not {type(model).__name__}")
    return model
