"""One built model that serves client after client, and never remembers the last."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from unbitrium_flwr.training.models import fast_convolutions
from unbitrium_flwr.training.models.calling import call_model
from unbitrium_flwr.training.records import to_record

_MODULE_KEYS = vars(nn.Module()).keys()
_IMMUTABLE = (type(None), bool, int, float, str, tuple, Tensor)


def takes_tokens(model: nn.Module) -> bool:
    """Say whether integer inputs are indices to this model, not numbers."""
    return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())


def materialize(model: nn.Module, inputs: Any) -> None:
    """Give lazy layers their shapes."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        modes = [(module, module.training) for module in model.modules()]
        with torch.no_grad():
            call_model(model.eval(), inputs)
        for module, training in modes:
            module.training = training


class ReusableModel:
    """A model, with the knowledge of which of its tensors change.

    Attributes
    ----------
    tensors
        The state dict, as the model's own tensors.
    trained
        The names of the parameters that train.
    changing
        Those, and the buffers that training may change. Only these travel.
    aliases
        Further names of tied tensors, each with the first name.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.tokens = module, takes_tokens(module)
        state = module.state_dict(keep_vars=True)
        self.tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        first = {id(tensor): name for name, tensor in reversed(self.tensors.items())}
        self.aliases = {n: first[id(t)] for n, t in self.tensors.items() if first[id(t)] != n}
        self._frozen_norms = {
            layer: [first[id(buffer)] for buffer in layer.buffers() if id(buffer) in first]
            for parent in module.modules()
            for layer in parent.children()
            if _is_frozen_norm(layer, parent, module)
        }
        fixed = {name for names in self._frozen_norms.values() for name in names}
        own = {name: tensor for name, tensor in self.tensors.items() if name not in self.aliases}
        self.trained = [name for name, tensor in own.items() if tensor.requires_grad]
        if not self.trained:
            raise ValueError("the model has no parameter that trains")
        self.frozen = [
            n for n, t in own.items() if isinstance(t, nn.Parameter) and not t.requires_grad
        ]
        self.changing = [name for name in own if name not in fixed.union(self.frozen)]
        self.pretrained: set[str] | None = None  # Of the frozen ones, once somebody has found out.
        self._first_values = {name: own[name].detach().clone() for name in self.changing}
        self._rest = _StateOutside(module, list(own.values()))
        self.nbytes = sum(t.nbytes for t in (*own.values(), *self._first_values.values()))

    def first_record(self, names: list[str]) -> ArrayRecord:
        """Return these tensors as they were built."""
        values = self.tensors | self._first_values
        return to_record({name: values[self.aliases.get(name, name)] for name in names})

    @torch.no_grad()
    def load(self, arrays: Mapping[str, Tensor], *, training: bool) -> nn.Module:
        """Return the model as it was built, but for these arrays."""
        self._rest.restore()
        values = {**self._first_values, **arrays}
        for name, value in values.items():
            if name not in self.tensors:
                raise ValueError(f"the server sent the array {name!r}, which the model lacks")
            if value.shape != (tensor := self.tensors[name]).shape:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, not {tuple(value.shape)}"
                )
            tensor.copy_(value)
        self.module.train(training)
        for layer, statistics in self._frozen_norms.items():
            # Runs that were stored with such statistics among their arrays go on updating them.
            if not any(name in arrays for name in statistics):
                layer.eval()
        return self.module

    def speed_up(self, inputs: Any, seeded: Callable[[], AbstractContextManager[None]]) -> None:
        """Use faster convolutions, if the model gives the same numbers on these inputs."""

        def outputs(training: bool) -> Any:
            with seeded():
                return call_model(self.load({}, training=training), inputs)

        fast_convolutions.speed_up(self.module, outputs)

    def record(self, names: list[str]) -> ArrayRecord:
        """Return the present values of these tensors."""
        # A module may have put a new tensor in a buffer's place.
        state = self.tensors | dict(self.module.named_buffers(remove_duplicate=False))
        return to_record({name: state[name] for name in names})


def _is_frozen_norm(layer: nn.Module, parent: nn.Module, model: nn.Module) -> bool:
    """A pretrained model comes in eval mode as a whole, so that alone freezes nothing."""
    if layer.training or getattr(layer, "running_mean", None) is None:
        return False
    if parent.training:
        return True
    weights = list(layer.parameters())
    return not any(weight.requires_grad for weight in weights) if weights else model.training


class _StateOutside:
    """All of a model but its state dict's values: attributes, other buffers, hooks, flags."""

    def __init__(self, model: nn.Module, stored: list[Tensor]) -> None:
        modules = list(model.modules())
        self._shared = {id(part): part for part in (*modules, *stored)}
        self._parameters = [(weight, weight.requires_grad) for weight in model.parameters()]
        self._attributes = [(vars(module), dict(vars(module))) for module in modules]
        self._tables = [
            (value, value.copy())
            for module in modules
            for key, value in vars(module).items()
            if key in _MODULE_KEYS and isinstance(value, dict | set)
        ]
        held = [
            (vars(m), k, v) for m in modules for k, v in vars(m).items() if k not in _MODULE_KEYS
        ]
        self._tensors = [
            (tensor, tensor.clone())
            for tensor in (*model.buffers(), *(value for _, _, value in held))
            if isinstance(tensor, Tensor)
            and not (id(tensor) in self._shared or tensor.requires_grad or tensor.is_sparse)
        ]
        self._shared |= {id(tensor): tensor for tensor, _ in self._tensors}
        self._mutable = [entry for entry in held if self._needs_copies(entry[2])]

    def restore(self) -> None:
        for table, first in (*self._attributes, *self._tables):
            table.clear()
            table.update(first)
        for weight, trains in self._parameters:
            weight.grad, weight.requires_grad = None, trains
        for tensor, values in self._tensors:
            if not torch.equal(tensor, values):
                tensor.data = values.clone()
        memo = dict(self._shared) if self._mutable else {}
        for attributes, key, first in self._mutable:
            attributes[key] = copy.deepcopy(first, memo)

    def _needs_copies(self, value: Any) -> bool:
        if isinstance(value, _IMMUTABLE):
            return False
        try:
            return copy.deepcopy(value, dict(self._shared)) is not value
        except Exception:  # A lock or an open file, say. It is shared as it is.
            return False
