"""The ClientApp. The server imports this file too, so torch is loaded only on first use."""

import gc
import os
import sys
from types import ModuleType

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from unbitrium_flwr._extras import needs_simulation_extra
from unbitrium_flwr.training.user_errors import showing_users_line

# A study starts Ray under another HOME, and leaves the user's own here.
USER_HOME_VARIABLE = "UNBITRIUM_FLWR_USER_HOME"


def _with_users_line(message: Message, context: Context, handle: ClientAppCallable) -> Message:
    with showing_users_line():
        try:
            return handle(message, context)
        except RuntimeError as error:
            if "use_deterministic_algorithms" not in str(error):
                raise
            raise RuntimeError(
                f"{str(error).partition(', but you')[0]} on this device, so the run would not "
                "repeat. Use another layer, or set deterministic = false"
            ) from error


app = ClientApp(mods=[_with_users_line])


def _worker() -> ModuleType:
    if home := os.environ.pop(USER_HOME_VARIABLE, None):
        os.environ["HOME"] = home
    if "torch" not in sys.modules:
        # Looking for garbage among torch's objects takes a third of the time that it loads in.
        gc.disable()
        with needs_simulation_extra("The app"):
            import torch  # noqa: F401
        gc.freeze()
        gc.enable()
    with needs_simulation_extra("The app"):
        from unbitrium_flwr.app import worker
    return worker


@app.query("capacity")
def capacity(message: Message, context: Context) -> Message:
    """Say how many SuperNodes there are, and how many messages can be worked on at once."""
    nodes = int(context.node_config.get("num-partitions", 0))
    workers, unassigned_gpu = 0, False
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        mine, cluster = ray.get_runtime_context().get_assigned_resources(), ray.cluster_resources()
        workers = int(min(cluster[kind] / mine[kind] for kind in ("CPU", "GPU") if kind in mine))
        unassigned_gpu = "GPU" in cluster and "GPU" not in mine
    answer = ConfigRecord({"nodes": nodes, "workers": workers, "unassigned-gpu": unassigned_gpu})
    return Message(RecordDict({"capacity": answer}), reply_to=message)


@app.query("prepare")
def prepare(message: Message, context: Context) -> Message:
    """Load torch, so that all workers pay for that at the same time."""
    _worker()
    return Message(RecordDict(), reply_to=message)


@app.query("initialize")
def initialize(message: Message, context: Context) -> Message:
    """Build a run's initial model."""
    return Message(_worker().initialize(message.content), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train each client that the message is for."""
    return Message(_worker().train_clients(message, context), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Score the global model on some of the test and validation rows."""
    return Message(_worker().evaluate_part(message.content), reply_to=message)
