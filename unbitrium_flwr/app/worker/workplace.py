"""What a worker holds for a run. Data and models stay warm between messages."""

from collections import OrderedDict
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import nn

from unbitrium_flwr.app.job import Job, Stream, decode_data, random_stream
from unbitrium_flwr.app.worker.devices import choose_device
from unbitrium_flwr.training.data.cache import is_shared, open_shared, share
from unbitrium_flwr.training.local.examples import Examples, Rows, Tensors
from unbitrium_flwr.training.models import build_model, model_builder
from unbitrium_flwr.training.models.reusable import ReusableModel, materialize, takes_tokens
from unbitrium_flwr.training.records import to_tensors
from unbitrium_flwr.training.seeding import seeded

_MOST_MODELS, _MOST_MODEL_BYTES = 64, 2**30
_models: OrderedDict[tuple[Any, ...], ReusableModel] = OrderedDict()


def forget_models() -> None:
    """Leave the process as one that has not worked yet."""
    _models.clear()


class Workplace:
    """A run's data, task, algorithm and model, on a device."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        # On another machine than the server's, the first worker decodes its own copy.
        fingerprint, settings = job.data_fingerprint, job.settings
        if not is_shared(fingerprint) and share(decode_data(settings, job.host)) != fingerprint:
            raise ValueError(f"this machine's copy of {settings.dataset} differs from the server's")
        self.data = open_shared(fingerprint)
        self.bfloat16 = settings.precision == "bfloat16"
        self.task, self.algorithm = job.task(self.data), job.algorithm()
        self._record: ArrayRecord | None = None
        self._tensors: dict[str, torch.Tensor] = {}

    @classmethod
    def of(cls, job: Job) -> Workplace:
        """Return the workplace on this worker's device."""
        return cls(job, choose_device(job.host.device, job.host.deterministic))

    @cached_property
    def model(self) -> ReusableModel:
        """The model, built from the run's seed: that also decides what never travels."""
        settings = self.job.settings
        build = model_builder(settings.model, self.job.host.code_dir)
        key = (
            build,
            self.job.data_fingerprint,
            settings.seed,
            self.device,
        )
        if key not in _models:
            model = ReusableModel(self._build().to(self.device))
            if self.device.type == "cpu":
                model.speed_up(self._few_inputs(model.tokens), self._seeded)
            _models[key] = model
        _models.move_to_end(key)
        while len(_models) > 1 and (
            len(_models) > _MOST_MODELS
            or sum(model.nbytes for model in _models.values()) > _MOST_MODEL_BYTES
        ):
            _models.popitem(last=False)
        return _models[key]

    def load(self, arrays: ArrayRecord, *, training: bool) -> nn.Module:
        """Return the model with these arrays, which a message's clients or blocks often share."""
        if arrays is not self._record:
            self._record, self._tensors = arrays, to_tensors(arrays, self.device)
        return self.model.load(self._tensors, training=training)

    def constants(self) -> list[str]:
        """Return the tensors that never change, but for frozen weights that any seed gives."""
        model = self.model
        if model.pretrained is None:
            other = self._build(1).state_dict() if model.frozen else {}
            model.pretrained = {
                name for name in model.frozen if torch.equal(model.tensors[name].cpu(), other[name])
            }
        left_out = model.pretrained.union(model.changing, model.aliases)
        return [name for name in model.tensors if name not in left_out]

    def examples(self, rows: Rows) -> Examples:
        """Return these training rows."""
        return Examples(self.data.train_inputs, self.data.train_labels, rows, self.model.tokens)

    def _build(self, *variant: int) -> nn.Module:
        settings, data = self.job.settings, self.data
        with self._seeded(*variant):
            model = build_model(
                settings.model, data.input_shape, data.num_outputs, self.job.host.code_dir
            )
            materialize(model, self._few_inputs(takes_tokens(model)))
        return model

    def _seeded(self, *variant: int) -> AbstractContextManager[None]:
        return seeded(random_stream(self.job.settings.seed, Stream.WEIGHTS, *variant))

    def _few_inputs(self, tokens: bool) -> Tensors:
        data, rows = self.data, np.arange(3) % len(self.data.train_labels)
        return Examples(data.train_inputs, data.train_labels, rows, tokens).tensors(rows, "cpu")[0]
