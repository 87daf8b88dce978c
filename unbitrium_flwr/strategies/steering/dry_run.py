"""What a controller would decide about rounds on which it has no hold."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unbitrium_flwr.control.harm import Suspicion
from unbitrium_flwr.control.verdict import Fate
from unbitrium_flwr.strategies.reporting import Reporter, logger
from unbitrium_flwr.strategies.screening import Model
from unbitrium_flwr.strategies.steering import verdict_log
from unbitrium_flwr.strategies.steering.steering import Round, Steering

_ABOUT_CLIENTS = ("control-confirmed", "control-ignored")  # who were sent nothing to confirm


class DryRun(Steering):
    """Steers a copy of the global model that nobody gets."""

    def begin(self) -> None:
        """Prepare for a new round."""
        super().begin()
        self._configs: list[Mapping[str, Any]] = []

    def note_config(self, config: Mapping[str, Any]) -> None:
        """Note a client's config, which is read only where an error can end no run."""
        self._configs.append(config)

    def follow(
        self,
        server_round: int,
        this: Round,
        result: Model | None,
        suspicion: Suspicion,
        reporter: Reporter,
    ) -> dict[str, float]:
        """Decide on a round that the real run began with this `suspicion`, and tell of it."""
        before = self.memory = replace(self.memory, suspicion=suspicion)
        self.models.shown = this.start.tensors
        try:
            for config in self._configs:
                self.instructions.note_own(config, self._inner.fit_api)
            seen = self.observe_result(self.observe_replies(this), this, result)
            verdict, _ = self.settle(seen, this, result)
        except Exception as error:  # A user's policy, which is on trial here.
            text = f"Dry run, round {server_round}: the controller would have raised {error!r}"
            reporter.warn("dry run", text, about=type(error))
            return {}
        words = verdict_log.in_words(self.memory, verdict)
        logger.info("Dry run, round %s: the controller would say: %s", server_round, words)
        told = {
            key.replace("control-", "dry-run-"): value
            for key, value in self.metrics(seen, verdict).items()
            if key.startswith("control-") and key not in _ABOUT_CLIENTS
        }
        # The round stays and the clients keep their settings, so the next one is no second try.
        if verdict.fate in (Fate.DISCARDED, Fate.UNDONE):
            self.memory = replace(self.memory, control=before.control)
        self.models.held = None
        return told
