"""What the wrappers of both APIs offer beside their API's own methods."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from unbitrium_flwr.control.harm import Suspicion
from unbitrium_flwr.control.verdict import Memory
from unbitrium_flwr.strategies.live.journal import Journal
from unbitrium_flwr.strategies.rounds import Rounds
from unbitrium_flwr.strategies.screening import Model

_STATE_VERSION = 2
_DRY_RUN = "@dry-run/"


class Wrapper:
    """The state of a drift strategy, and the way through to the strategy inside it."""

    inner: Any
    _rounds: Rounds
    _journal: Journal

    @property
    def stop_reason(self) -> str | None:
        """Why training was stopped early, or None."""
        return self._rounds.stop_reason

    @property
    def fallback(self) -> Model | None:
        """The arrays that later rounds may need, as `.npy` bytes by name.

        They are the last good model while it is held and, under names that begin with "@", the
        point that clients get next if it is not the model that was returned.
        """
        rounds = self._rounds
        tried = (rounds.dry_run and rounds.dry_run.models.to_arrays()) or {}
        arrays = rounds.steering.models.to_arrays() or {}
        return arrays | {_DRY_RUN + name: data for name, data in tried.items()} or None

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapper's and the controller's state as JSON-able values.

        Neither `fallback` nor the inner strategy's state is in it.
        """
        rounds = self._rounds
        return {
            "version": _STATE_VERSION,
            "baseline": rounds.reporter.baseline,
            "memory": asdict(rounds.steering.memory),
            "clients-lr": rounds.steering.instructions.clients_lr,
            "stop-reason": rounds.stop_reason,
            "privacy-spent": rounds.budget.spent,
            "dry-run": rounds.dry_run and asdict(rounds.dry_run.memory),
        }

    def load_state_dict(self, state: Mapping[str, Any], fallback: Model | None = None) -> None:
        """Continue from the result of `state_dict`, and from the `fallback` of that time."""
        rounds = self._rounds
        try:
            state = _from_version_1(state) if state["version"] == 1 else state
            baseline, memory = state["baseline"], Memory.from_dict(state["memory"])
            if state["version"] != _STATE_VERSION or not 0 < (baseline or 1) < math.inf:
                raise TypeError(f"version {state['version']!r}, baseline {baseline!r}")
            clients_lr, stop_reason = state["clients-lr"], state["stop-reason"]
            tried = Memory.from_dict(state["dry-run"]) if state.get("dry-run") else Memory()
        except (KeyError, TypeError) as error:
            raise ValueError(f"Not the whole state of a drift strategy: {error!r}") from None
        steering, arrays = rounds.steering, dict(fallback or {})
        apart = {
            n.removeprefix(_DRY_RUN): arrays.pop(n) for n in [*arrays] if n.startswith(_DRY_RUN)
        }
        if rounds.dry_run:
            rounds.dry_run.memory = tried
            rounds.dry_run.models.load_arrays(apart)
        steering.models.load_arrays(arrays)
        if steering.models.held is None and memory.suspicion.held_norm is not None:
            memory = replace(memory, suspicion=Suspicion())
        steering.memory, rounds.reporter.baseline = memory, baseline
        steering.instructions.clients_lr, rounds.stop_reason = clients_lr, stop_reason
        rounds.budget.spent = max(rounds.budget.spent, state.get("privacy-spent", 0.0))

    def _raise_if_all_failed(self, last_round: bool) -> None:
        try:
            self._rounds.raise_if_all_failed(last_round)
        except RuntimeError:
            self._journal.close()
            raise

    def __getattr__(self, name: str) -> Any:
        # Code that read its strategy's attributes keeps working after the one-line change.
        if name == "inner" or name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.inner, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    steering = state["steering"]
    watch = steering["watch"] or {}
    suspicion = {
        "held_norm": watch.get("reference"),
        "rising": int(watch.get("reference") is not None),
        "blown_up": bool(watch.get("strikes")),
        "strikes": watch.get("strikes", 0),
    }
    memory = {"suspicion": suspicion, "control": steering["control"], "pace": {}}
    return {**state, **steering, "version": _STATE_VERSION, "memory": memory}
