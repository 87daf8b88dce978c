"""Flower's simulation engine, without three of its limits. Nothing else reaches inside it.

Flower feeds each worker from a thread, in a pool that stops at min(32, this machine's CPUs + 4).
It finds a message only by asking every SuperNode ten times a second, and its store keeps every
message's metadata until the process ends. The `simulation` extra pins Flower's minor version for
this file's sake.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, Queue, SimpleQueue
from typing import Any, cast
from unittest.mock import patch
from uuid import uuid4

import flwr.simulation
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce import vce_api
from flwr.serverapp import Grid, ServerApp

_MOST_WORKERS = 100_000


class _DirectGrid:
    """A Grid that hands messages straight to the engine's workers, and keeps none of them."""

    grid: Grid

    def __init__(self) -> None:
        self._outbox: SimpleQueue[Message | None] = SimpleQueue()
        self._replies: dict[str, Message] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.grid, name)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        message_ids = []
        for message in messages:
            message_ids.append(str(uuid4()))
            vars(message.metadata)["_message_id"] = message_ids[-1]  # It has no setter.
            self._outbox.put(message)
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(asked) for asked in message_ids if asked in self._replies]

    def send_and_receive(self, messages: Iterable[Message], **options: Any) -> Iterable[Message]:
        return type(self.grid).send_and_receive(cast(Grid, self), messages, **options)

    def hand_out(self, _state: object, queue: Queue[Message], *_: object) -> None:
        """Stand in for Flower's `add_messages_to_queue`."""
        while (message := self._outbox.get()) is not None:
            queue.put(message)

    def take_in(self, _state: object, queue: Queue[Message], stop: threading.Event) -> None:
        """Stand in for Flower's `put_message_into_state`."""
        while not stop.is_set():
            with suppress(Empty):
                reply = queue.get(timeout=0.1)
                self._replies[reply.metadata.reply_to_message_id] = reply
        self._outbox.put(None)


def run_simulation(
    serve: Callable[[Grid, Context], None],
    client_app: ClientApp,
    num_supernodes: int,
    client_resources: dict[str, Any],
    verbose: bool = False,
) -> None:
    """Run on the Ray that this process has joined."""
    direct, server_app = _DirectGrid(), ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        direct.grid = grid
        serve(cast(Grid, direct), context)

    with patch.multiple(
        vce_api,
        ThreadPoolExecutor=partial(ThreadPoolExecutor, _MOST_WORKERS),
        add_messages_to_queue=direct.hand_out,
        put_message_into_state=direct.take_in,
    ):
        flwr.simulation.run_simulation(
            server_app,
            client_app,
            num_supernodes,
            backend_config={"client_resources": client_resources},
            verbose_logging=verbose,
        )
