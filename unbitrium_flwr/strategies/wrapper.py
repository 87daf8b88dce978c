"""What the wrappers of both APIs offer beside their API's own methods."""

from collections.abc import Mapping
from typing import Any

from unbitrium_flwr.strategies.rounds import Rounds
from unbitrium_flwr.strategies.steering import Model


class Wrapper:
    """The state of a drift strategy, and the way through to the strategy inside it."""

    inner: Any
    _rounds: Rounds

    @property
    def stop_reason(self) -> str | None:
        """Why training was stopped early, or None."""
        return self._rounds.steering.stop_reason

    @property
    def fallback(self) -> Model | None:
        """The last good model, as `.npy` bytes by name, while it may be needed."""
        return self._rounds.steering.fallback

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapper's and the controller's state as JSON-able values.

        Neither `fallback` nor the inner strategy's state is in it.
        """
        return self._rounds.reporter.state_dict() | {"steering": self._rounds.steering.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any], fallback: Model | None = None) -> None:
        """Continue from the result of `state_dict`, and from the `fallback` of that time."""
        self._rounds.reporter.load_state_dict(state)
        try:
            self._rounds.steering.load_state_dict(state["steering"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"Not the whole state of a drift strategy: {error!r}") from None
        self._rounds.steering.fallback = fallback

    def __getattr__(self, name: str) -> Any:
        # Code that read its strategy's attributes keeps working after the one-line change.
        if name == "inner" or name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.inner, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"
