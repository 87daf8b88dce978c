"""What a worker does for the ClientApp. Data and models stay warm between messages."""

import dataclasses
import os
from functools import cache, lru_cache
from typing import Any, cast

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from unbitrium_flwr.app.job import EVALUATION_BATCH, Job, Stream, decode_data, random_stream
from unbitrium_flwr.app.transport.bundles import nest, unnest
from unbitrium_flwr.strategies.fednova import NOVA_STEPS
from unbitrium_flwr.strategies.flower.records import view_array
from unbitrium_flwr.strategies.scaffold import CONTROL
from unbitrium_flwr.training import local
from unbitrium_flwr.training.data import Dataset
from unbitrium_flwr.training.data.cache import is_shared, open_shared, share
from unbitrium_flwr.training.fednova import nova_steps
from unbitrium_flwr.training.models import build_model
from unbitrium_flwr.training.records import to_record, to_tensors
from unbitrium_flwr.training.scaffold import ScaffoldCorrection
from unbitrium_flwr.training.settings import LocalSettings


def initialize(content: RecordDict) -> RecordDict:
    """Return the seeded initial weights, and the names that drift should leave out."""
    job = Job.of(content)
    device, data = _device(job.host.device, job.visible_gpus), _data(job)
    _seed_torch(random_stream(job.settings.seed, Stream.WEIGHTS), device)
    model = build_model(job.settings.model, *_signature(data), job.host.code_dir)
    state = model.state_dict()
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    facts = ConfigRecord(
        {
            "untrained": [name for name in state if name not in trained],
            "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        }
    )
    return RecordDict({"arrays": to_record(state), "facts": facts})


def train_clients(content: RecordDict) -> RecordDict:
    """Train each client in the bundle, and return their replies and states."""
    parts = unnest(content)
    job = Job.of(parts.pop("run"))
    return nest(
        {client: _train_client(job, int(client), unnest(part)) for client, part in parts.items()}
    )


def _train_client(job: Job, client: int, parts: dict[str, RecordDict]) -> RecordDict:
    settings, data = job.settings, _data(job)
    content, state = parts["content"], parts.get("state") or RecordDict()
    config = cast(dict[str, Any], content["config"])
    model = _loaded_model(job, content.array_records["arrays"])
    rng = random_stream(settings.seed, Stream.BATCHES, config["server-round"], client)
    _seed_torch(rng, _device(job.host.device, job.visible_gpus))

    asked = LocalSettings.read(config, lr=settings.lr, epochs=settings.local_epochs)
    time_for = cast(int, parts["client"]["limits"]["epochs"])
    done = dataclasses.replace(asked, epochs=min(asked.epochs, time_for))
    rows = view_array(parts["client"].array_records["data"]["rows"])
    correction = ScaffoldCorrection(model, content, state) if CONTROL in content else None
    work = local.train(
        model,
        local.Examples(data.train_inputs, data.train_labels, rows),
        done,
        rng,
        batch_size=settings.batch_size,
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        correction=correction,
    )

    metrics = MetricRecord(
        {
            "num-examples": len(rows),
            "train-loss": work.mean_loss,
            "local-steps": work.steps,
            "local-examples": len(rows) * done.epochs,
            **asked.confirmation(),
        }
    )
    if settings.strategy == "fednova":
        metrics[NOVA_STEPS] = nova_steps(work.steps, momentum=settings.momentum)
    reply = RecordDict({"arrays": to_record(model.state_dict()), "metrics": metrics})
    if correction is not None:
        reply[CONTROL] = correction.finish()
    return nest({"content": reply, "state": state})


def evaluate_part(content: RecordDict) -> RecordDict:
    """Score the model on a range of test rows."""
    job = Job.of(content)
    data, model = _data(job), _loaded_model(job, content.array_records["arrays"])
    part = cast(dict[str, int], content["part"])
    examples = local.Examples(
        data.test_inputs, data.test_labels, np.arange(part["start"], part["stop"])
    )
    _seed_torch(
        random_stream(job.settings.seed, Stream.WEIGHTS), _device(job.host.device, job.visible_gpus)
    )
    correct, losses = local.evaluate(model, examples, EVALUATION_BATCH)
    return RecordDict({"metrics": MetricRecord({"correct": correct, "losses": losses})})


def _data(job: Job) -> Dataset:
    # On another machine than the server's, the first worker decodes its own copy.
    fingerprint = job.data_fingerprint
    if not is_shared(fingerprint) and share(decode_data(job.settings, job.host)) != fingerprint:
        raise ValueError(f"this machine's copy of {job.settings.dataset} differs from the server's")
    return open_shared(fingerprint)


def _signature(data: Dataset) -> tuple[tuple[int, ...], int]:
    return data.train_inputs.shape[1:], len(data.class_names)


@cache
def _device(choice: str, visible_gpus: str | None) -> torch.device:
    local.prepare_process()
    if visible_gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError('device is "cuda", but this worker sees no GPU')
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    return torch.device("cuda")


def _seed_torch(rng: np.random.Generator, device: torch.device) -> None:
    seed = int(rng.integers(2**63))
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@lru_cache(maxsize=8)
def _warm_model(
    name: str, signature: tuple[tuple[int, ...], int], code_dir: str, device: torch.device
) -> torch.nn.Module:
    return build_model(name, *signature, code_dir).to(device)


def _loaded_model(job: Job, arrays: ArrayRecord) -> torch.nn.Module:
    device = _device(job.host.device, job.visible_gpus)
    model = _warm_model(job.settings.model, _signature(_data(job)), job.host.code_dir, device)
    model.load_state_dict(to_tensors(arrays))
    return model
