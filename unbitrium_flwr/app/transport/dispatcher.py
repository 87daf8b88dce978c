"""Let many runs share one Grid, and hear of replies sooner than `send_and_receive` does."""

import itertools
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Self, cast

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

ASSIGN_GPUS = 'Assign some with --federation-config "client-resources-num-gpus=0.25".'
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.005, 0.25
_ROLL_CALL_SECONDS = 5.0


class ClientError(RuntimeError):
    """A ClientApp failed. Going on without it would change the results, so the run ends."""


class CancelledError(RuntimeError):
    """The dispatcher closed before a reply came."""


@dataclass(frozen=True)
class Capacity:
    """The size of the federation."""

    nodes: int
    workers: int
    unassigned_gpu: bool


class Dispatcher:
    """Sends each message to the next SuperNode in turn. One thread does all talking to Flower."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._outbox: SimpleQueue[tuple[Message, Future[RecordDict]]] = SimpleQueue()
        self._waiting: dict[str, Future[RecordDict]] = {}
        self._addressees: dict[str, int] = {}
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self) -> Self:
        self._nodes = itertools.cycle(self._connected(at_least=1))
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()
        self._thread.join()

    def cancel(self, reason: Exception | None = None) -> None:
        """Fail whatever waits for a reply, now or later."""
        with self._lock:
            self._failure = self._failure or reason or CancelledError()

    def send(self, message_type: str, content: RecordDict) -> Future[RecordDict]:
        """Send a message, and return the future content of its reply."""
        future: Future[RecordDict] = Future()
        with self._lock:
            if self._failure:
                raise self._failure
            self._outbox.put((Message(content, next(self._nodes), message_type), future))
        return future

    def measure(self) -> Capacity:
        """Wait for the federation, set its workers warming up, and return its size."""
        reply = self.send("query.capacity", RecordDict()).result()
        answer = cast(dict[str, Any], reply["capacity"])
        nodes = self._connected(at_least=answer["nodes"])
        self._nodes = itertools.cycle(nodes)
        workers = answer["workers"] or len(nodes)
        for _ in range(workers):
            self.send("query.prepare", RecordDict())
        return Capacity(len(nodes), workers, answer["unassigned-gpu"])

    def _connected(self, at_least: int) -> list[int]:
        while len(nodes := list(self._grid.get_node_ids())) < at_least:
            time.sleep(0.05)
        return nodes

    def _serve(self) -> None:
        try:
            last_news = last_roll_call = time.monotonic()
            cost = 0.0
            while not self._failure:
                # A tenth of the silence so far, or less where asking costs next to nothing.
                pause = min((time.monotonic() - last_news) / 10, 100 * cost)
                pause = min(max(pause, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
                pushed, began = self._push(pause), time.monotonic()
                if (self._outbox.empty() and self._pull()) or pushed:
                    last_news = time.monotonic()
                else:
                    cost = time.monotonic() - began
                if began - last_roll_call > _ROLL_CALL_SECONDS:
                    last_roll_call = began
                    self._call_the_roll()
        except Exception as error:
            self.cancel(error)
        while not self._outbox.empty():
            self._outbox.get()[1].set_exception(self._failure)
        for future in self._waiting.values():
            future.set_exception(self._failure)

    def _push(self, pause: float) -> bool:
        try:
            message, future = self._outbox.get(timeout=pause)
        except Empty:
            return False
        self._waiting["unsent"] = future
        message_ids = list(self._grid.push_messages([message]))
        if not any(message_ids):
            raise ClientError(f"SuperNode {message.metadata.dst_node_id} is gone")
        self._waiting[message_ids[0]] = self._waiting.pop("unsent")
        self._addressees[message_ids[0]] = message.metadata.dst_node_id
        return True

    def _call_the_roll(self) -> None:
        """Flower sends no error for a SuperNode that leaves with a message."""
        present = set(self._grid.get_node_ids())
        self._pull()  # It may have answered first.
        for node in set(self._addressees.values()) - present:
            raise ClientError(f"SuperNode {node} is gone")

    def _pull(self) -> bool:
        if not self._waiting:
            return False
        replies = list(self._grid.pull_messages(list(self._waiting)))
        for reply in replies:
            if reply.has_error():
                raise ClientError(f"A client failed: {_last_words(reply.error.reason or '')}")
            del self._addressees[reply.metadata.reply_to_message_id]
            self._waiting.pop(reply.metadata.reply_to_message_id).set_result(reply.content)
        return bool(replies)


def _last_words(reason: str) -> str:
    """Cut Ray's tracebacks, which Flower has logged already, down to the error."""
    return reason.rpartition("ClientAppException occurred. Message: ")[2].removesuffix("'>")
