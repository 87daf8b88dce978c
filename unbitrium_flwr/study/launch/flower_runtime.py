"""Flower's simulation engine, without two of its limits. Nothing else reaches inside it.

Flower feeds each worker from a thread, in a pool that stops at min(32, this machine's CPUs + 4).
It also finds a message only by asking every SuperNode ten times a second. The `simulation` extra
pins Flower's minor version for this file's sake.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, Queue, SimpleQueue
from typing import Any, cast
from unittest.mock import patch

import flwr.simulation
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce import vce_api
from flwr.server.superlink.linkstate import LinkState
from flwr.serverapp import Grid, ServerApp

_MOST_WORKERS = 100_000


class _PromptGrid:
    """A Grid that tells the engine of each message, and asks only for replies that have come."""

    grid: Grid

    def __init__(self) -> None:
        self._addressees: SimpleQueue[int | None] = SimpleQueue()
        self._answered: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.grid, name)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        message_ids = list(self.grid.push_messages(messages))
        for message in messages:
            self._addressees.put(message.metadata.dst_node_id)
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        ready = [message_id for message_id in message_ids if message_id in self._answered]
        self._answered.difference_update(ready)
        return self.grid.pull_messages(ready) if ready else []

    def send_and_receive(self, messages: Iterable[Message], **options: Any) -> Iterable[Message]:
        return type(self.grid).send_and_receive(cast(Grid, self), messages, **options)

    def hand_out(self, state: LinkState, queue: Queue[Message], *_: object) -> None:
        """Stand in for Flower's `add_messages_to_queue`."""
        while (node := self._addressees.get()) is not None:
            for message in state.get_messages(dst_node_id=node, limit=1):
                queue.put(message)
                state.acknowledge_messages([message.metadata.message_id])

    def take_in(self, state: LinkState, queue: Queue[Message], stop: threading.Event) -> None:
        """Stand in for Flower's `put_message_into_state`."""
        while not stop.is_set():
            with suppress(Empty):
                state.store_messages([reply := queue.get(timeout=0.1)])
                self._answered.add(reply.metadata.reply_to_message_id)
        self._addressees.put(None)


def run_simulation(
    serve: Callable[[Grid, Context], None],
    client_app: ClientApp,
    num_supernodes: int,
    client_resources: dict[str, Any],
    verbose: bool = False,
) -> None:
    """Run on the Ray that this process has joined."""
    prompt, server_app = _PromptGrid(), ServerApp()

    @server_app.main()
    def main(grid: Grid, context: Context) -> None:
        prompt.grid = grid
        serve(cast(Grid, prompt), context)

    with patch.multiple(
        vce_api,
        ThreadPoolExecutor=partial(ThreadPoolExecutor, _MOST_WORKERS),
        add_messages_to_queue=prompt.hand_out,
        put_message_into_state=prompt.take_in,
    ):
        flwr.simulation.run_simulation(
            server_app,
            client_app,
            num_supernodes,
            backend_config={"client_resources": client_resources},
            verbose_logging=verbose,
        )
