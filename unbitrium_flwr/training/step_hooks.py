"""Act inside the step of whichever torch optimizer trains a model.

The hooks are torch's global ones: the optimizer may not exist yet, or may be hidden in a
wrapper such as Opacus's. They touch only parameters and groups that were named to them.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_FACTOR, _SCHEDULED = "unbitrium_lr_factor", "unbitrium_scheduled_lr"

# A model has one term of each kind, so a new one displaces what a failed round left behind.
_watching: weakref.WeakValueDictionary[tuple[type, int], GradientTerm]
_watching = weakref.WeakValueDictionary()


class GradientTerm:
    """Something that is added to a model's gradients, once for each optimizer step."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = list(parameters)
        self._places = {id(parameter): place for place, parameter in enumerate(parameters)}
        self._due: set[int] = set()
        self._unasked = False

    def add_to_gradients(self) -> None:
        """Add the term. Call it once between `backward` and the optimizer's `step`."""
        if not self._parameters:
            return
        if self._under_opacus:
            self._add_in_next_step()
        else:
            self._due.clear()
            with torch.no_grad():
                self._add(range(len(self._parameters)))

    def _add(self, places: Sequence[int]) -> None:
        """Add the term to the gradients of the parameters at these places."""
        raise NotImplementedError

    @functools.cached_property
    def _under_opacus(self) -> bool:
        """Whether a DPOptimizer will replace the gradients before it hands them on."""
        return any(hasattr(parameter, "summed_grad") for parameter in self._parameters)

    def _add_in_next_step(self) -> None:
        _register_hooks()
        _watching[type(self), id(self._parameters[0])] = self
        self._due.update(self._places.values())

    def _add_in_every_step(self) -> None:
        self._unasked = True
        self._add_in_next_step()

    def _stop(self) -> None:
        self._unasked = False
        self._due.clear()

    def _stepped_by(self, optimizer: Optimizer) -> set[int]:
        ids = (
            id(p) for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        )
        return {self._places[key] for key in ids if key in self._places}

    def _renew(self, optimizer: Optimizer) -> None:
        if self._unasked:
            self._due |= self._stepped_by(optimizer)

    def _add_what_is_due(self, optimizer: Optimizer) -> None:
        if places := self._due and self._due & self._stepped_by(optimizer):
            self._due -= places
            with torch.no_grad():
                if _unscale(optimizer):
                    self._add(sorted(places))


def add_into_gradients(parameters: Sequence[Tensor], terms: Sequence[Tensor], scale: float) -> None:
    """Add scale * term to each gradient, be it dense, sparse or missing."""
    gradients, dense_terms = [], []
    for parameter, term in zip(parameters, terms, strict=True):
        gradient = parameter.grad
        if gradient is None:
            parameter.grad = term * scale
        elif gradient.is_sparse:
            gradient.add_(term.to_sparse(gradient.sparse_dim()), alpha=scale)
        else:
            gradients.append(gradient)
            dense_terms.append(term)
    if gradients:
        torch._foreach_add_(gradients, dense_terms, alpha=scale)


def set_base_rate(optimizer: Optimizer, lr: float) -> None:
    """Give the fastest group this rate, or this base for its schedule; the others keep their ratio.

    A scheduler that exists already holds its own copy of the base, and cannot be reached from
    the optimizer. So its rates are left as they are, and are multiplied within each step.
    """
    groups = optimizer.param_groups
    if all("initial_lr" in group for group in groups) and (base := max(map(_base_of, groups))):
        _register_hooks()
        for group in groups:
            group[_FACTOR] = lr / float(base)
    else:
        fastest = max(group["lr"] for group in groups)
        for group in groups:
            group["lr"] = lr * (group["lr"] / fastest if fastest else 1.0)
            group.pop(_FACTOR, None)


def _base_of(group: dict[str, Any]) -> Any:
    return group.get("max_lr", group["initial_lr"])  # OneCycleLR is set by its peak


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _terms() -> list[GradientTerm]:
    return [term for reference in _watching.valuerefs() if (term := reference()) is not None]


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    for group in optimizer.param_groups:
        if _FACTOR in group:
            group["lr"] = group.setdefault(_SCHEDULED, group["lr"]) * group[_FACTOR]
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _with_terms(kwargs["closure"], optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _with_terms(args[1], optimizer), *args[2:]), kwargs
    for term in _terms():
        term._add_what_is_due(optimizer)
    return args, kwargs


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        if _SCHEDULED in group:
            group["lr"] = group.pop(_SCHEDULED)
    for term in _terms():
        term._renew(optimizer)


def _with_terms(closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
    """Add the terms after each call of a closure, since that is what computes the gradients."""

    def evaluate() -> Any:
        for term in _terms():
            term._renew(optimizer)
        loss = closure()
        for term in _terms():
            term._add_what_is_due(optimizer)
        return loss

    return evaluate


def _unscale(optimizer: Any) -> bool:
    """Say whether the step will count. A GradScaler leaves this work to a fused optimizer."""
    if getattr(optimizer, "found_inf", False):
        return False
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        optimizer.grad_scale = None
        for group in optimizer.param_groups:
            for gradient in (p.grad for p in group["params"] if p.grad is not None):
                gradient.div_(scale.to(gradient.device))
    return True
