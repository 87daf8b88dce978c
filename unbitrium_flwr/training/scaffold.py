"""SCAFFOLD on the client."""

import torch
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from torch import nn

from unbitrium_flwr.strategies.scaffold import ACCEPTED_ROUND, CONTROL
from unbitrium_flwr.training.records import to_record, to_tensors

_ACCEPTED, _PROPOSED, _PROPOSED_IN = "scaffold-accepted", "scaffold-proposed", "scaffold-round"


class ScaffoldCorrection:
    """A client's side of `Scaffold`: option II of Karimireddy et al. (ICML 2020).

    Create it just after loading the global weights, call `step` after each optimizer step,
    and reply with `finish()` under the key "control". The correction bypasses the optimizer,
    so momentum does not amplify it. A new control variate counts only once the server has
    used the reply, which keeps both sides in step through time-outs and discarded rounds.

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
        if CONTROL not in content.array_records:
            raise ValueError(f"the message has no {CONTROL!r} record: the server needs Scaffold")
        config = next(c for c in content.config_records.values() if ACCEPTED_ROUND in c)
        self._round, self._state = config["server-round"], state
        if _PROPOSED in state and state[_PROPOSED_IN]["round"] == config[ACCEPTED_ROUND]:
            state[_ACCEPTED] = state[_PROPOSED]

        self._server = to_tensors(content.array_records[CONTROL])
        self._own = (
            to_tensors(state.array_records[_ACCEPTED])
            if config[ACCEPTED_ROUND] and _ACCEPTED in state
            else {name: torch.zeros_like(tensor) for name, tensor in self._server.items()}
        )
        trained = {
            name: parameter.detach()
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and name in self._server
        }
        if not trained:
            raise ValueError("no trained parameter of the model is named in the server's arrays")
        self._names, self._parameters = list(trained), list(trained.values())
        self._start = [parameter.clone() for parameter in self._parameters]
        self._corrections = [
            torch.empty_like(parameter).copy_(self._server[name] - self._own[name])
            for name, parameter in trained.items()
        ]
        self._total_lr = 0.0

    def step(self, lr: float) -> None:
        """Move the weights by -lr * (c - c_i)."""
        torch._foreach_add_(self._parameters, self._corrections, alpha=-lr)
        self._total_lr += lr

    def finish(self) -> ArrayRecord:
        """Keep the new control variate, and return its change for the server."""
        changes = {name: torch.zeros_like(tensor) for name, tensor in self._server.items()}
        if self._total_lr:
            for name, start, end in zip(self._names, self._start, self._parameters, strict=True):
                changes[name] = (start - end).cpu() / self._total_lr - self._server[name]
        self._state[_PROPOSED] = to_record({n: self._own[n] + changes[n] for n in changes})
        self._state[_PROPOSED_IN] = ConfigRecord({"round": self._round})
        return to_record(changes)
