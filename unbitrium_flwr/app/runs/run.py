"""One run: its rounds, from the start or from its checkpoint."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from unbitrium_flwr.app.job import Stream, random_stream
from unbitrium_flwr.app.logs import logger
from unbitrium_flwr.app.runs.strategy import RunStrategy
from unbitrium_flwr.app.transport.hosting import Assignment, HostedClients
from unbitrium_flwr.results.store import RunStore

Row = dict[str, Any]
_LONG_ROUND_SECONDS = 60.0


@dataclass(frozen=True)
class _EndedRound:
    """A round that waits for its score, to be stored."""

    row: Row
    checkpoint: RecordDict
    outdated_states: list[tuple[int, int]] = field(default_factory=list)


class Run:
    """Each round is scored and stored while the next one trains."""

    def __init__(
        self, hosted: HostedClients, store: RunStore, on_round: Callable[[Row], None]
    ) -> None:
        self._hosted, self._store, self._on_round = hosted, store, on_round
        self._settings = hosted.job.settings
        start = hosted.dispatcher.send("query.initialize", hosted.job.content).result()
        facts = cast(dict[str, Any], start["facts"])
        self.device: str = facts["device"]
        self._arrays = start.array_records["arrays"]
        self.model_bytes = self._arrays.count_bytes()
        self._constants, self._aliases = start.array_records["constants"], start["aliases"]
        self._untrained = facts["untrained"]
        self._strategy = RunStrategy(hosted.job, hosted.federation, self._untrained)
        self._round, self._resumed = 0, False
        self._state_rounds: dict[int, int] = {}

    def resume(self) -> bool:
        """Go to the stored checkpoint, and say whether that was possible."""
        records = self._store.checkpoint()
        if records is None:
            return False
        progress = json.loads(cast(str, records["progress"]["json"]))
        try:
            self._strategy.restore(progress, records)
        except ValueError as error:
            logger.warning("The run starts again from round 0: %s", error)
            self._strategy = RunStrategy(self._hosted.job, self._hosted.federation, self._untrained)
            return False
        self._round, self._arrays = progress["round"], records.array_records["model"]
        self._state_rounds, self._resumed = dict(progress["client-states"]), True
        # A round that was scored only for being the last is now as in a longer run.
        scores = (
            set() if self._is_scored(self._round) else self._store.rounds()[0].keys() - {"round"}
        )
        self._store.rewind(self._round, drop=scores)
        return True

    def execute(self) -> None:
        """Run the remaining rounds, and store the final model."""
        ended = None if self._resumed else _EndedRound({"round": 0}, self._checkpoint())
        storing: Future[None] | None = None
        with ThreadPoolExecutor(1) as storer:

            def store_ended() -> None:
                nonlocal ended, storing
                if ended is not None:
                    scores = self._start_scoring(ended)
                    if storing is not None:
                        storing.result()
                    storing, ended = storer.submit(self._store_round, ended, scores), None

            while not self._is_over():
                # Behind the training, scoring fills the workers' wait for the slowest client
                # and for the server, but a long round should not wait that long to be stored.
                if ended is not None and ended.row.get("seconds", math.inf) > _LONG_ROUND_SECONDS:
                    store_ended()
                ended = self._train_round(meanwhile=store_ended)
            store_ended()
        if storing is not None:
            storing.result()
        model = self._final_model()
        self._store.finish(model, self._outcome(model))

    def _is_over(self) -> bool:
        last = self._round == self._settings.num_server_rounds
        return last or self._strategy.stop_reason is not None

    def _train_round(self, meanwhile: Callable[[], None]) -> _EndedRound:
        began, number, settings = time.perf_counter(), self._round + 1, self._settings
        lr = settings.lr * settings.lr_decay ** (number - 1)
        config = ConfigRecord({"lr": lr, "local-epochs": self._hosted.federation.epochs})
        assignments = self._assign(self._strategy.configure(number, self._arrays, config), number)
        bundles = self._hosted.start_training(number, assignments, self.model_bytes)
        meanwhile()
        replies, states, work = self._hosted.finish_training(assignments, bundles)
        self._arrays, metrics = self._strategy.aggregate(number, self._arrays, replies)
        self._round = number

        if metrics.get("control-discarded"):
            states = {}
        outdated = [(c, self._state_rounds[c]) for c in states if c in self._state_rounds]
        if metrics.get("control-rolled-back") and self._strategy.forget_rounds():
            outdated, self._state_rounds = list(self._state_rounds.items()), {}
        for client, state in states.items():
            self._store.write_state(client, number, state)
            self._state_rounds[client] = number
        told = self._columns(metrics)
        row = {"round": number, **told, **work, "seconds": time.perf_counter() - began}
        return _EndedRound(row, self._checkpoint(), outdated)

    def _columns(self, metrics: MetricRecord) -> Row:
        """What clients or a strategy report must not pass for a score of the global model."""
        return {
            f"train-{key}" if self._hosted.scorer.may_report(key) else key: value
            for key, value in metrics.items()
            if not (key.startswith("applied-") or isinstance(value, list))
        }

    def _assign(self, messages: list[Message], number: int) -> list[Assignment]:
        """Give stragglers a random, lower number of epochs, as the FedProx paper does."""
        settings = self._settings
        rng = random_stream(settings.seed, Stream.STRAGGLERS, number)
        count = min(round(settings.stragglers * len(messages)), len(messages) - 1)
        slow = {
            int(index): int(rng.integers(1, settings.local_epochs))
            for index in rng.permutation(len(messages))[:count]
        }
        return [
            Assignment(message, slow.get(index), self._state_for(message))
            for index, message in enumerate(messages)
            if not (settings.drop_stragglers and index in slow)
        ]

    def _state_for(self, message: Message) -> RecordDict:
        client = message.metadata.dst_node_id
        if client not in self._state_rounds:
            return RecordDict()
        return self._store.read_state(client, self._state_rounds[client])

    def _is_scored(self, number: int) -> bool:
        return number % self._settings.eval_every == 0 or self._is_over()

    def _start_scoring(self, ended: _EndedRound) -> list[Future[RecordDict]]:
        if not self._is_scored(ended.row["round"]):
            return []
        return self._hosted.start_evaluation(ended.checkpoint.array_records["model"])

    def _store_round(self, ended: _EndedRound, scores: list[Future[RecordDict]]) -> None:
        row = {**ended.row, **(self._hosted.finish_evaluation(scores) if scores else {})}
        row = {key: value for key, value in row.items() if math.isfinite(value)}
        self._store.commit(row, ended.checkpoint)
        self._store.drop_states(ended.outdated_states)
        self._on_round(row)

    def _checkpoint(self) -> RecordDict:
        progress, records = self._strategy.save()
        progress |= {"round": self._round, "client-states": list(self._state_rounds.items())}
        text = json.dumps(progress)
        return RecordDict(
            {"model": self._arrays, "progress": ConfigRecord({"json": text}), **records}
        )

    def _final_model(self) -> ArrayRecord:
        """Return all of the state dict that the model's function does not bring itself."""
        model = {
            **self._arrays,
            **{k: v for k, v in self._constants.items() if k not in self._arrays},
        }
        aliases = cast(dict[str, str], self._aliases)
        return ArrayRecord(model | {k: model[v] for k, v in aliases.items() if v in model})

    def _outcome(self, model: ArrayRecord) -> Mapping[str, Any]:
        digest = hashlib.sha256()
        for name, array in model.items():
            digest.update(name.encode() + array.data)
        reason = self._strategy.stop_reason
        return {
            "status": "finished" if reason is None else "stopped",
            "rounds": self._round,
            "reason": reason,
            "model-sha256": digest.hexdigest(),
        }
