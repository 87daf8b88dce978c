"""Run the real ServerApp and ClientApp in this process, for tests that do not need Ray."""

import copy
import random
import uuid

from flwr.app import Context, Error, Message, RecordDict

import tests.strategies.harness  # noqa: F401  (lets Flower build messages outside a run)
from unbitrium_flwr.app import client_app, server_app
from unbitrium_flwr.app.folder import prepare_folder
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.study.config import read_study


class LocalGrid:
    """Works messages off in a random order, on nodes with random ids."""

    def __init__(self, nodes=2, app=client_app.app, fail_after=None):
        self.app, self.fail_after, self.pending = app, fail_after, {}
        self.contexts = {
            (node := random.getrandbits(64)): Context(
                1, node, {"partition-id": index, "num-partitions": nodes}, RecordDict(), {}
            )
            for index in range(nodes)
        }

    def get_node_ids(self):
        return set(self.contexts)

    def push_messages(self, messages):
        sent = {uuid.uuid4().hex: message for message in messages}
        for message_id, message in sent.items():
            message.metadata.__dict__["_message_id"] = message_id  # as Flower's grids do
        self.pending |= {key: copy.deepcopy(message) for key, message in sent.items()}
        return list(sent)

    def pull_messages(self, message_ids):
        due = [self.pending.pop(message_id) for message_id in message_ids]
        return [self._answer(message) for message in random.sample(due, len(due))]

    def send_and_receive(self, messages, timeout=None):
        return self.pull_messages(self.push_messages(messages))

    def _answer(self, message):
        try:
            if self.fail_after is not None and message.metadata.message_type == "train":
                self.fail_after -= 1
                if self.fail_after < 0:
                    raise RuntimeError("power cut")
            return self.app(message, self.contexts[message.metadata.dst_node_id])
        except Exception as error:
            return Message(Error(2, str(error)), reply_to=message)


def serve(run_config, **grid):
    server_app.app(LocalGrid(**grid), Context(1, 0, {}, RecordDict(), run_config))


def run_app(out, nodes=2, fail_after=None, **settings):
    """Do what `flwr run` does, and return the run's store."""
    config = {key.replace("_", "-"): value for key, value in settings.items()}
    serve({"num-clients": 20, **config, "out": str(out)}, nodes=nodes, fail_after=fail_after)
    return Manifest.read(out).runs[0].store(out)


def run_study_here(config, out, **grid):
    out.mkdir(exist_ok=True)
    manifest = read_study(config, None)
    prepare_folder(manifest, out)
    serve({"study": str(out)}, **grid)
    return manifest


def results(store):
    """Return all that must repeat bit for bit."""
    rounds = [{k: v for k, v in row.items() if k != "seconds"} for row in store.rounds()]
    return rounds, store.model_file.read_bytes()


def series(store, metric):
    return [row[metric] for row in store.rounds() if metric in row]
