"""All that a server must get back after a restart, as values for JSON and as records."""

import random
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from flwr.app import RecordDict

from unbitrium_flwr.strategies.flower.state import StrategyState, UnsavableStateError
from unbitrium_flwr.strategies.live.folder import packed, unpacked
from unbitrium_flwr.strategies.rounds import Rounds
from unbitrium_flwr.strategies.screening import Model, SentModel

_ADVICE = "Keep numbers and arrays in its attributes, or give it state_dict and load_state_dict."


class Stateful(Protocol):
    """A drift strategy."""

    @property
    def fallback(self) -> Model | None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any], fallback: Model | None = None) -> None: ...


class Checkpoints:
    """Saves and loads a wrapper, the strategy in it and the model. Create it before round 1."""

    def __init__(self, wrapper: Stateful, rounds: Rounds) -> None:
        self._wrapper, self._rounds = wrapper, rounds
        self._inner = StrategyState(rounds.inner.strategy)

    def save(self, model: Model) -> tuple[dict[str, Any], RecordDict]:
        """Return the state after a round that left users with this model."""
        rounds = self._rounds
        values: dict[str, Any] = {"strategy": self._wrapper.state_dict()}
        values["any-client-succeeded"] = rounds.any_client_succeeded
        if not rounds.inner.private:  # There they would let a reader take the noise out again.
            values["generators"] = _generators()
        try:
            if odd := model.keys() - SentModel(model).arrays.keys():
                raise UnsavableStateError(f"{min(odd)!r} is no NumPy array of numbers")
            records = self._inner.save()
        except UnsavableStateError as error:
            values["unsaved"], records = str(error), RecordDict()
            text = f"This run cannot resume: the strategy's state cannot be saved, since {error}."
            rounds.reporter.warn("checkpoint", f"{text} {_ADVICE}")
        records["model"], records["fallback"] = packed(model), packed(self._wrapper.fallback or {})
        return values, records

    def load(self, values: Mapping[str, Any], records: RecordDict) -> Model:
        """Continue from the result of `save`, and return its model."""
        if "unsaved" in values:
            raise ValueError(f"the strategy's state was not saved, since {values['unsaved']}")
        self._inner.load(records)
        arrays = records.array_records
        self._wrapper.load_state_dict(values["strategy"], unpacked(arrays["fallback"]))
        self._rounds.note_earlier_success()
        _set_generators(values.get("generators"))
        return unpacked(arrays["model"])


def _generators() -> list[Any]:
    """Return the state of the global generators, from which Flower samples clients."""
    name, keys, *rest = np.random.get_state()  # noqa: NPY002
    return [random.getstate(), [name, np.asarray(keys).tolist(), *rest]]


def _set_generators(states: list[Any] | None) -> None:
    if states is None:  # An app that seeds NumPy would draw the noise of its first rounds again.
        np.random.seed()  # noqa: NPY002
        return
    (version, keys, gauss), numpys = states
    random.setstate((version, tuple(keys), gauss))
    np.random.set_state(tuple(numpys))  # noqa: NPY002
