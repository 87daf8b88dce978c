"""Put a controller's settings into each client's config, and check what the client confirms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from unbitrium_flwr.control import DriftController
from unbitrium_flwr.control.controller import ControlState
from unbitrium_flwr.control.keys import APPLIED_EPOCHS, APPLIED_LR, APPLIED_MU, ConfigKeys
from unbitrium_flwr.strategies.client_metrics import number
from unbitrium_flwr.strategies.screening import Reply


class Instructions:
    """One round's settings. `own` holds the user's, as `Signal` takes them."""

    def __init__(
        self, controller: DriftController | None, state: ControlState, clients_lr: float | None
    ) -> None:
        self._controller, self._state = controller, state
        self.clients_lr = clients_lr  # as they reported it, for servers that send none
        self.own: dict[str, Any] = {}
        self._expected: dict[object, dict[str, float]] = {}

    def note_own(self, config: Mapping[str, Any], fit_api: bool) -> str:
        """Note the user's own settings for a client, and return the key of mu."""
        keys = self._controller.keys if self._controller else ConfigKeys()
        mu_key = next((key for key in keys.mu_names if key in config), keys.mu_names[fit_api])
        for name, key, kind in (
            ("lr", keys.lr, float),
            ("epochs", keys.epochs, int),
            ("mu", mu_key, float),
        ):
            if key in config:
                self.own[name] = max(kind(config[key]), self.own.get(name, 0))
        return mu_key

    def changes(self, client: object, config: Mapping[str, Any], fit_api: bool) -> dict[str, float]:
        """Return what to change in a client's config."""
        if self._controller is None:
            return {}
        keys, mu_key = self._controller.keys, self.note_own(config, fit_api)
        changes = self._controller.changes(self._state, config, mu_key, self.clients_lr)
        echoes = {keys.lr: APPLIED_LR, keys.epochs: APPLIED_EPOCHS, mu_key: APPLIED_MU}
        self._expected[client] = {echoes[key]: v for key, v in changes.items() if key in echoes}
        return changes

    def confirmed_share(self, replies: Sequence[Reply]) -> float:
        """Return the share of the replies that confirm their own settings, and note their rate."""
        rates = [
            rate
            for reply in (replies if self._controller else ())
            if (rate := number(reply.metrics, APPLIED_LR)) is not None
            and all(
                math.isclose(number(reply.metrics, key) or 0.0, value, rel_tol=1e-6)
                for key, value in self._expected.get(reply.sender, {}).items()
            )
        ]
        if rates:
            self.clients_lr = max(rates) / self._state.decision.lr_scale
        return len(rates) / max(len(replies), 1)
