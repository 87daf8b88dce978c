"""Gather each round's metrics for `on_round` and `out`, and stand in for the stored rounds.

Flower's loops always begin at round 1. After a restart, they pass through the stored rounds
without asking any client. A round is stored as soon as it is aggregated, before its model reaches
anyone, so the last stored one is evaluated again.
"""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from numbers import Integral, Real
from typing import Any

from unbitrium_flwr.results.manifest import ROUNDS_KEY
from unbitrium_flwr.strategies.flower.inbox import Metrics
from unbitrium_flwr.strategies.live.checkpoints import Checkpoints, Stateful
from unbitrium_flwr.strategies.live.folder import Folder
from unbitrium_flwr.strategies.reporting import held_log, logger
from unbitrium_flwr.strategies.rounds import Rounds
from unbitrium_flwr.strategies.screening import Model

# A round's stages, each named by the prefix of its metrics.
TRAINING, ON_CLIENTS, ON_SERVER = "", "evaluate/", "server/"
_OWN_COLUMNS = ("round", "seconds")


class Journal:
    """One run of one wrapper. Without `on_round` and `out` it only counts the rounds."""

    def __init__(self, wrapper: Stateful, rounds: Rounds) -> None:
        self._wrapper, self._rounds, self._options = wrapper, rounds, rounds.options
        self._folder = Folder(self._options.out) if self._options.out else None
        self._checkpoints: Checkpoints | None = None
        self.planned: int | None = None  # the number of rounds
        self.last_stage = TRAINING  # after which a round is complete, as far as the loop is known
        self.model: Model = {}  # as users have it
        self._start: Model | None = None  # until a loop that resumes has been given another model
        self._stored: dict[int, Metrics] = {}
        self._done = self._evaluated = 0  # the last rounds that need no training, no evaluation
        self._round: int | None = None
        self._metrics: Metrics = {}
        self._began = self._seconds = 0.0
        self._is_saved = self._is_told = True

    def open(self, start: Model | None) -> bool:
        """Resume the folder's run, or begin one if there is a `start`. Say whether it resumed."""
        if self._folder is None or self._checkpoints is not None:
            return False
        folder, name, stored = self._folder, self._rounds.inner.name, self._folder.read()
        checkpoints = Checkpoints(self._wrapper, self._rounds)
        # A run in which nothing ever worked has nothing to go on from.
        if stored and (resumes := stored[0]["any-client-succeeded"]):
            folder.check(name, start)
            try:
                if stored[0]["round"] > (self.planned or math.inf):
                    raise ValueError(f"it has {stored[0]['round']} rounds, not {self.planned}")
                self.model, self._start = checkpoints.load(*stored[:2]), start
            except ValueError as error:
                raise ValueError(f"The run in {folder.out} cannot resume: {error}") from error
            self._go_on_from(stored[0]["row"], stored[2], folder)
        elif start is not None:
            resumes = False
            folder.begin(name, start)
            logger.info("Storing each round in %s", folder.out)
        else:
            return False
        planned = {ROUNDS_KEY: self.planned} if self.planned else {}
        folder.record_launch(name, planned | self._options.settings(), self._options.defaults())
        self._checkpoints = checkpoints
        return resumes

    def _go_on_from(self, last: Metrics, rows: list[Metrics], folder: Folder) -> None:
        self._stored = {row["round"]: row for row in rows}
        self._done = self._evaluated = last["round"]
        logger.info("Resuming after round %s, from %s", self._done, folder.out)
        if folder.has_ended and (self._rounds.stop_reason or self.planned == self._done):
            return
        folder.rewind(max(self._stored, default=0))
        self._is_told = self._done in self._stored
        row = self._stored.setdefault(self._done, last)
        self._round, self._evaluated, self._seconds = self._done, self._done - 1, row["seconds"]
        self._metrics = {key: value for key, value in row.items() if key not in _OWN_COLUMNS}

    def is_stored(self, server_round: int, stage: str) -> bool:
        """Say whether an earlier process has done this stage of a round."""
        return bool(self._done) and server_round <= (self._evaluated if stage else self._done)

    def stored(self, server_round: int, stage: str) -> Metrics:
        """Return the metrics of a stage that `is_stored`."""
        others = (ON_CLIENTS, ON_SERVER) if stage == TRAINING else ()
        return {
            key.removeprefix(stage): value
            for key, value in self._stored.get(server_round, {}).items()
            if key.startswith(stage) and not key.startswith(others) and key not in _OWN_COLUMNS
        }

    def stored_model(self, server_round: int) -> Model | None:
        """Return what a stored round hands to the loop: only the last one has a model."""
        return self.model if server_round == self._done else None

    def current(self, given: Model) -> Model:
        """Return the stored model to a loop that still holds the initial one."""
        return self.model if given == self._start else given

    def begin(self, server_round: int, model: Model) -> None:
        """Note that a round is about to be trained from this model."""
        if not self._is_told and self._round != self._done:  # The loop leaves that stage out.
            self.last_stage = TRAINING
        self.close()
        if self._folder and server_round != (expected := (self._round or self._done) + 1):
            raise ValueError(f"out= needs round {expected} next, and got round {server_round}")
        self._round, self._metrics, self.model = server_round, {}, model
        self._began, self._is_saved, self._is_told = time.monotonic(), False, False

    def train(
        self, server_round: int, finish: Callable[[], tuple[Model | None, Metrics]]
    ) -> tuple[Model | None, Metrics]:
        """Finish a round, and store it before its result is returned."""
        if server_round != self._round:
            return finish()
        # A round that is not stored is repeated, so its noised figures would go uncounted.
        with held_log() if self._folder and self._rounds.inner.private else nullcontext():
            model, metrics = finish()
            if model is not None:
                self.model, self._start = model, None
            self._metrics |= metrics
            self._save()
        if self.last_stage == TRAINING:
            self.close()
        return model, metrics

    def evaluated(self, server_round: int, stage: str, metrics: Mapping[str, Any] | None) -> None:
        """Add an evaluation's metrics to their round."""
        named = {stage + key: value for key, value in (metrics or {}).items()}
        if server_round == 0 and self._round is None and self._folder and named:
            self._folder.write_row({"round": 0, **_storable(named)})
        if server_round != self._round:
            return
        self._metrics |= named
        if self._is_told and self._folder and (named or stage == self.last_stage):
            self._write_row(self._folder)
        elif stage == self.last_stage:
            self.close()

    def close(self) -> None:
        """Tell of the round, if that has not been done."""
        if self._is_told or self._round is None:
            return
        if not self._is_saved:  # Nobody was sampled, or secure aggregation gave up.
            self._metrics["drift-clients"] = 0
            self._save()
        if self._folder:
            self._write_row(self._folder)
        self._is_told = True
        for number, callback in enumerate(self._options.on_round):
            try:
                callback(self._round, dict(self._metrics))
            except Exception as error:
                text = f"Round {self._round}: on_round raised {error!r}. Training goes on."
                self._rounds.reporter.warn(f"callback {number}", text, about=type(error))
            else:
                self._rounds.reporter.resolved(f"callback {number}")

    def end(self, stop_reason: str | None = None) -> None:
        """Note that the loop is over."""
        self.close()
        if self._folder and self._round and not self._folder.has_ended:
            self._folder.finish(self.model, self._round, stop_reason or self._rounds.stop_reason)

    def _save(self) -> None:
        self._seconds = time.monotonic() - self._began
        if self._folder and self._checkpoints:
            values, records = self._checkpoints.save(self.model)
            progress = {"round": self._round, "row": self._row(), **values}
            self._folder.write_checkpoint(progress, records)
        self._is_saved = True

    def _write_row(self, folder: Folder) -> None:
        folder.write_row(row := self._row())
        if self._round == self.planned or self._rounds.stop_reason:
            folder.finish(self.model, row["round"], self._rounds.stop_reason)

    def _row(self) -> Metrics:
        return {"round": self._round, **_storable(self._metrics), "seconds": self._seconds}


def _storable(metrics: Mapping[str, Any]) -> Metrics:
    """Return the finite numbers. A list or a text could hold a value for each client."""
    return {
        f"train/{key}" if key in _OWN_COLUMNS else key: (
            int(value) if isinstance(value, Integral) else float(value)
        )
        for key, value in metrics.items()
        if isinstance(value, Real) and math.isfinite(value)
    }
