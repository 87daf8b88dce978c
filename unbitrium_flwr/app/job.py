"""What a worker must know about a run, and the random streams that both sides draw from."""

from enum import IntEnum
from functools import cached_property, lru_cache

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel

from unbitrium_flwr.algorithms.parts import Algorithm
from unbitrium_flwr.app.settings import Host, RunSettings
from unbitrium_flwr.training.data import Dataset, load_dataset
from unbitrium_flwr.training.tasks import Task, build_task


class Stream(IntEnum):
    """Independent uses of a run's seed. Cohorts take streams 1 and 2."""

    WEIGHTS = 3
    BATCHES = 4
    STRAGGLERS = 5
    VALIDATION = 6
    POOLING = 7
    AUGMENTATION = 8
    SERVER = 9
    SCORING = 10


def random_stream(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """Return a generator that depends on its arguments alone, never on the arm or the worker."""
    return np.random.default_rng([seed, stream, *position])


def decode_data(settings: RunSettings, host: Host) -> Dataset:
    """Load the run's data set from its source."""
    return load_dataset(
        settings.dataset,
        host.data_dir,
        code_dir=host.code_dir,
        seed=settings.seed,
        num_clients=settings.num_clients,
        targets=build_task(settings.task, host.code_dir).targets,
        pixels=settings.pixels,
        label_column=settings.label_column,
        client_column=settings.client_column,
        split_column=settings.split_column,
        ignore_columns=settings.ignore_columns,
    )


class Job(BaseModel, frozen=True):
    """The part of every message that names the run."""

    settings: RunSettings
    host: Host
    data_fingerprint: str

    @cached_property
    def content(self) -> RecordDict:
        """The job as message content."""
        return RecordDict({"job": ConfigRecord({"json": self.model_dump_json()})})

    def algorithm(self) -> Algorithm:
        """Find the parts of the run's algorithm."""
        return Algorithm.named(self.settings.strategy, self.settings.client, self.host.code_dir)

    def task(self, data: Dataset) -> Task:
        """Build the run's task."""
        task = build_task(self.settings.task, self.host.code_dir)
        task.prepare(data.train_labels)
        return task

    @staticmethod
    def of(content: RecordDict) -> Job:
        """Read `content` back."""
        return _parse_job(content.config_records["job"]["json"])  # type: ignore[arg-type]


@lru_cache(maxsize=64)
def _parse_job(text: str) -> Job:
    return Job.model_validate_json(text)
