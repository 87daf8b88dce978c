"""SCAFFOLD on the client."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from torch import Tensor, nn

from unbitrium_flwr.strategies.scaffold import (
    ACCEPTED_ROUND,
    CONTROL,
    FIRST_RULE,
    LOST,
    ROUND,
    WEIGHT_RATIO,
)
from unbitrium_flwr.training.records import to_record, to_tensors
from unbitrium_flwr.training.step_hooks import GradientTerm, add_into_gradients

_ACCEPTED, _PROPOSED, _ROUNDS = "scaffold-accepted", "scaffold-proposed", "scaffold-round"
# What DataParallel, Opacus, torch.compile and activation checkpointing put into names.
_WRAPPERS = {"module", "_module", "_orig_mod", "_checkpoint_wrapped_module"}


class ScaffoldCorrection(GradientTerm):
    """A client's side of `Scaffold` (Karimireddy et al., ICML 2020).

    Create it just after loading the global weights, train, and reply with `finish()` under the
    key "control". Meanwhile any torch optimizer of the model sees the gradient g + c - c_i.
    A loop without one calls `add_to_gradients` before each update, or `step` after it.

    The new c_i is the mean of the round's g, which for plain SGD is the paper's option II. It
    counts only once the server has used the reply, which keeps both sides in step through
    time-outs and discarded rounds.

    Parameters
    ----------
    model
        The model that is trained.
    content
        The content of the server's message.
    state
        `context.state`, where the client's control variate is kept.
    """

    def __init__(self, model: nn.Module, content: RecordDict, state: RecordDict) -> None:
        configs = [c for c in content.config_records.values() if ROUND in c]
        if CONTROL not in content.array_records or not configs:
            raise ValueError(f"the message has no {CONTROL!r} record: the server needs Scaffold")
        self._config, self._state = cast(dict[str, Any], configs[0]), state
        self._server = to_tensors(content.array_records[CONTROL])
        own = _accepted_variate(state, self._config[ACCEPTED_ROUND], self._server)
        self._lost = own is None
        self._own = self._server if own is None else own  # so a lost one corrects nothing

        named = _by_server_name(model, self._server)
        super().__init__(list(named.values()))
        self._names = list(named)
        self._start = [parameter.detach().clone() for parameter in self._parameters]
        self._steps, self._total_lr, self._in_gradients = [0] * len(named), 0.0, False
        if not self._config[FIRST_RULE]:
            self._add_in_every_step()

    def step(self, lr: float) -> None:
        """Move the weights by -lr * (c - c_i), unless the gradients have been corrected."""
        if not self._in_gradients:
            self._move(-lr)
            self._total_lr += lr

    def finish(self) -> ArrayRecord:
        """Keep the new control variate, and return its change, or word that the old one is lost."""
        self._stop()
        if self._lost:
            return to_record({LOST: torch.ones(1)})
        new = self._own | self._mean_gradients()
        self._state[_PROPOSED] = to_record(new)
        self._state[_ROUNDS] = ConfigRecord(
            {"round": self._config[ROUND], "accepted": self._config[ACCEPTED_ROUND]}
        )
        ratio = self._config[WEIGHT_RATIO]
        return to_record({name: new[name] - ratio * old for name, old in self._own.items()})

    @cached_property
    def _corrections(self) -> list[Tensor]:
        """Each c - c_i, wherever the model has moved by its first step."""
        return [
            torch.empty_like(parameter).copy_(self._server[name] - self._own[name])
            for name, parameter in zip(self._names, self._parameters, strict=True)
        ]

    @cached_property
    def _sums(self) -> list[Tensor]:
        return [
            torch.zeros_like(parameter, dtype=self._server[name].dtype)
            for name, parameter in zip(self._names, self._parameters, strict=True)
        ]

    def _move(self, factor: float) -> None:
        with torch.no_grad():
            torch._foreach_add_(self._parameters, self._corrections, alpha=factor)

    def _add(self, places: Sequence[int]) -> None:
        if self._config[FIRST_RULE]:
            return
        if self._total_lr:  # `step` followed steps that a GradScaler or Opacus had skipped
            self._move(self._total_lr)
        self._total_lr, self._in_gradients = 0.0, True
        parameters, sums, gradients = [self._parameters[place] for place in places], [], []
        for place, parameter in zip(places, parameters, strict=True):
            self._steps[place] += 1
            if (gradient := parameter.grad) is not None:
                sums.append(self._sums[place])
                gradients.append(gradient)
        if sums:
            torch._foreach_add_(sums, gradients)
        add_into_gradients(parameters, [self._corrections[place] for place in places], 1.0)

    def _mean_gradients(self) -> dict[str, Tensor]:
        if self._in_gradients:
            rows = zip(self._names, self._sums, self._steps, strict=True)
            return {name: total.cpu() / steps for name, total, steps in rows if steps}
        moves = {
            name: start.to(self._server[name]) - end.detach().to(self._server[name])
            for name, start, end in zip(self._names, self._start, self._parameters, strict=True)
        }
        if self._total_lr:
            return {
                name: self._own[name] + (move / self._total_lr - self._server[name])
                for name, move in moves.items()
            }
        if any(move.any() for move in moves.values()):
            raise RuntimeError(
                "The model was trained without SCAFFOLD's correction. Without a torch optimizer, "
                "call add_to_gradients() before each update, or step(lr) after it."
            )
        return {}


def _accepted_variate(
    state: RecordDict, accepted: int, server: Mapping[str, Tensor]
) -> dict[str, Tensor] | None:
    """Return the variate that the server has counted for this client, if it is still here."""
    if not accepted:
        return {name: torch.zeros_like(tensor) for name, tensor in server.items()}
    rounds = state.config_records.get(_ROUNDS, ConfigRecord())
    if rounds.get("round") == accepted:
        state[_ACCEPTED] = state[_PROPOSED]
    elif _ACCEPTED not in state or rounds.get("accepted", accepted) != accepted:
        return None
    return to_tensors(state.array_records[_ACCEPTED])


def _by_server_name(model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    """Return the trained parameters under the server's names. Others stay with the client."""
    unwrapped = {_unwrapped(name): name for name in names}
    found: dict[int, tuple[str, Tensor]] = {}
    unknown = []
    for name, parameter in model.named_parameters(remove_duplicate=False):
        shared = name if name in names else unwrapped.get(_unwrapped(name))
        if parameter.requires_grad and shared:
            found.setdefault(id(parameter), (shared, parameter))
        elif parameter.requires_grad:
            unknown.append(name)
    if unknown and (missing := unwrapped.keys() - map(_unwrapped, model.state_dict())):
        raise ValueError(
            f"the model trains {unknown[0]!r}, which the server did not send, and lacks "
            f"{unwrapped[min(missing)]!r}; pass the module whose names the server's arrays have"
        )
    if not found:
        raise ValueError("no trained parameter of the model is named in the server's arrays")
    return dict(found.values())


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
