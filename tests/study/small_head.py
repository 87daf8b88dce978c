"""Run on the Ray cluster at argv[1], and end only once six workers are busy at the same time."""

import os
import sys
import time
from pathlib import Path

import ray
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

from unbitrium_flwr.study.launch.flower_runtime import run_simulation

WORKERS = 6
client = ClientApp()


@client.query()
def wait_for_the_others(message, context):
    folder = Path(message.metadata.group_id)
    (folder / f"{ray.get_runtime_context().get_node_id()}.{os.getpid()}").touch()
    deadline = time.monotonic() + 60
    while len(list(folder.iterdir())) < WORKERS:
        assert time.monotonic() < deadline, "some workers stayed idle"
        time.sleep(0.05)
    return Message(RecordDict(), reply_to=message)


def serve(grid, context):
    while len(nodes := grid.get_node_ids()) < WORKERS:
        time.sleep(0.05)
    messages = [Message(RecordDict(), node, "query", group_id=sys.argv[2]) for node in nodes]
    assert [reply.has_error() for reply in grid.send_and_receive(messages)] == [False] * WORKERS
    assert not grid.state.message_store  # It would grow for as long as a study runs.


if __name__ == "__main__":
    ray.init(address=sys.argv[1])
    os.cpu_count = os.process_cpu_count = lambda: 1  # Flower would then feed five workers.
    run_simulation(serve, client, WORKERS, {"num_cpus": 0.33})
