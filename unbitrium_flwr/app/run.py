"""One run: its rounds, from the start or from its checkpoint."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, cast

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from unbitrium_flwr.app.job import Stream, random_stream
from unbitrium_flwr.app.strategy import build_inner, wrap
from unbitrium_flwr.app.transport.hosting import Assignment, HostedClients
from unbitrium_flwr.results.store import RunStore
from unbitrium_flwr.strategies.flower.records import to_record, to_tensors
from unbitrium_flwr.strategies.scaffold import Scaffold

Row = dict[str, Any]
_LONG_ROUND_SECONDS = 2.0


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
        self._inner = build_inner(self._settings, len(hosted.clients.rows))
        self._strategy = wrap(self._inner, hosted.job, facts["untrained"])
        self._round = 0
        self._state_rounds: dict[int, int] = {}

    def execute(self) -> None:
        """Run the remaining rounds, and store the final model."""
        ended = None if self._resume() else _EndedRound({"round": 0}, self._checkpoint())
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
                # Scoring fills the wait for Flower's next poll if it queues behind the
                # training, but a long round should not wait that long to be stored.
                if ended is not None and ended.row.get("seconds", math.inf) > _LONG_ROUND_SECONDS:
                    store_ended()
                ended = self._train_round(meanwhile=store_ended)
            store_ended()
        if storing is not None:
            storing.result()
        self._store.finish(self._arrays, self._outcome())

    def _is_over(self) -> bool:
        last = self._round == self._settings.num_server_rounds
        return last or self._strategy.stop_reason is not None

    def _train_round(self, meanwhile: Callable[[], None]) -> _EndedRound:
        began, number, settings = time.perf_counter(), self._round + 1, self._settings
        lr = settings.lr * settings.lr_decay ** (number - 1)
        config = ConfigRecord({"lr": lr, "local-epochs": settings.local_epochs})
        grid = cast(Grid, self._hosted)
        messages = list(self._strategy.configure_train(number, self._arrays, config, grid))
        assignments = self._assign(messages, number)
        bundles = self._hosted.start_training(assignments, self.model_bytes)
        meanwhile()
        replies, states = self._hosted.finish_training(assignments, bundles)

        # Totals say more than the means that the strategy would report.
        work = {
            key: sum(cast(int, reply.content["metrics"].pop(key)) for reply in replies)
            for key in ("local-steps", "local-examples")
        }
        arrays, metrics = self._strategy.aggregate_train(number, replies)
        self._round, self._arrays = number, self._arrays if arrays is None else arrays

        outdated = [(c, self._state_rounds[c]) for c in states if c in self._state_rounds]
        for client, state in states.items():
            self._store.write_state(client, number, state)
            self._state_rounds[client] = number
        told = {k: v for k, v in (metrics or {}).items() if not k.startswith("applied-")}
        row = {"round": number, **told, **work, "seconds": time.perf_counter() - began}
        return _EndedRound(row, self._checkpoint(), outdated)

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
            Assignment(message, slow.get(index, settings.local_epochs), self._state_for(message))
            for index, message in enumerate(messages)
            if not (settings.drop_stragglers and index in slow)
        ]

    def _state_for(self, message: Message) -> RecordDict:
        client = message.metadata.dst_node_id
        if client not in self._state_rounds:
            return RecordDict()
        return self._store.read_state(client, self._state_rounds[client])

    def _start_scoring(self, ended: _EndedRound) -> list[Future[RecordDict]]:
        if ended.row["round"] % self._settings.eval_every and not self._is_over():
            return []
        return self._hosted.start_evaluation(ended.checkpoint.array_records["model"])

    def _store_round(self, ended: _EndedRound, scores: list[Future[RecordDict]]) -> None:
        row = {**ended.row, **(self._hosted.finish_evaluation(scores) if scores else {})}
        row = {key: value for key, value in row.items() if math.isfinite(value)}
        self._store.commit(row, ended.checkpoint)
        self._store.drop_states(ended.outdated_states)
        self._on_round(row)

    def _checkpoint(self) -> RecordDict:
        progress = {
            "round": self._round,
            "strategy": self._strategy.state_dict(),
            "client-states": list(self._state_rounds.items()),
        }
        records = RecordDict(
            {"model": self._arrays, "progress": ConfigRecord({"json": json.dumps(progress)})}
        )
        if self._strategy.fallback is not None:
            records["fallback"] = to_record(self._strategy.fallback)
        if isinstance(self._inner, Scaffold):
            records.update(self._inner.state())
        return records

    def _resume(self) -> bool:
        records = self._store.checkpoint()
        if records is None:
            return False
        progress = json.loads(cast(str, records["progress"]["json"]))
        self._round, self._arrays = progress["round"], records.array_records["model"]
        self._state_rounds = dict(progress["client-states"])
        fallback = to_tensors(records.array_records["fallback"]) if "fallback" in records else None
        self._strategy.load_state_dict(progress["strategy"], fallback)
        if isinstance(self._inner, Scaffold):
            self._inner.restore(records)
        self._store.rewind(self._round)
        return True

    def _outcome(self) -> Mapping[str, Any]:
        digest = hashlib.sha256()
        for name, array in self._arrays.items():
            digest.update(name.encode() + array.data)
        reason = self._strategy.stop_reason
        return {
            "status": "finished" if reason is None else "stopped",
            "rounds": self._round,
            "reason": reason,
            "model-sha256": digest.hexdigest(),
        }
