"""Split a data set among the clients."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr._signature import signature
from unbitrium_flwr.app.settings import FLOWER_PARTITIONERS, RunSettings, suggestion
from unbitrium_flwr.partitioning import MoDMSampler, parse_mixture
from unbitrium_flwr.training.data import Dataset


@dataclass(frozen=True)
class Clients:
    """Each client's training rows and, under MoDM, its component."""

    rows: list[NDArray[np.int64]]
    components: NDArray[np.int64] | None = None
    share_shift: float | None = None  # How far MoDM's clients are from the shares that they drew.

    def fingerprint(self) -> str:
        """Return the SHA-256 of who holds which rows."""
        sizes = np.array([len(rows) for rows in self.rows])
        return hashlib.sha256(np.concatenate([sizes, *self.rows]).astype("<i8").data).hexdigest()

    def label_counts(self, dataset: Dataset) -> NDArray[np.int32]:
        """Return the clients x classes matrix of counts."""
        labels, classes = dataset.strata.train, len(dataset.strata.names)
        counts = [np.bincount(labels[rows], minlength=classes) for rows in self.rows]
        return np.array(counts, dtype=np.int32)


def split_among_clients(dataset: Dataset, settings: RunSettings) -> Clients:
    """Partition the training rows as the settings say."""
    if settings.split == "modm":
        return _modm(dataset, settings)
    if settings.split == "natural":
        return _natural(dataset, settings)
    return _with_flower(dataset, settings)


def _modm(dataset: Dataset, settings: RunSettings) -> Clients:
    mixture = parse_mixture(settings.mixture, len(dataset.strata.names), dataset.strata.names)
    sampler = MoDMSampler.from_mixture(
        mixture,
        num_clients=settings.num_clients,
        seed=settings.seed,
        sizes=settings.client_sizes,
        use_all_rows=settings.use_all_rows,
        follow_frequencies=settings.follow_frequencies,
        replace=settings.with_replacement,
        min_size=settings.min_client_size,
    )
    rows = sampler.partition(dataset.strata.train, dataset.strata.names)
    return Clients(rows, sampler.assignments, sampler.diagnostics.mean_share_shift)


def _natural(dataset: Dataset, settings: RunSettings) -> Clients:
    if dataset.train_clients is None:
        raise ValueError(f'{settings.dataset} has no clients of its own for partitioner "natural"')
    sizes = np.bincount(dataset.train_clients)
    if settings.num_clients not in (0, len(sizes)):
        raise ValueError(
            f"{settings.dataset} has {len(sizes)} clients, not {settings.num_clients}; "
            "set num-clients = 0"
        )
    return Clients(np.split(np.argsort(dataset.train_clients, kind="stable"), sizes.cumsum()[:-1]))


def flower_partitioner(settings: RunSettings) -> Any:
    """Build the flwr-datasets partitioner that the settings name."""
    from flwr_datasets import partitioner

    kind = getattr(partitioner, FLOWER_PARTITIONERS[settings.split])
    accepted = signature(kind).parameters
    ours = {"num_partitions": settings.num_clients, "partition_by": "label", "seed": settings.seed}
    options = {key.replace("-", "_"): value for key, value in settings.partitioner_options.items()}
    open_keys = [key for key in accepted if key not in ours]
    for key in options:
        if key not in open_keys:
            raise ValueError(
                f"partitioner-options: {settings.split} takes {open_keys}, not {key!r}."
                + suggestion(key, open_keys)
            )
    try:
        return kind(**{key: value for key, value in ours.items() if key in accepted}, **options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"partitioner-options: {error}") from error


def _with_flower(dataset: Dataset, settings: RunSettings) -> Clients:
    import datasets

    # Some of these partitioners cut the rows as they come, so shuffle as FederatedDataset does.
    order = np.random.default_rng(settings.seed).permutation(len(dataset.train_labels))
    partitioner = flower_partitioner(settings)
    partitioner.dataset = datasets.Dataset.from_dict(
        {"row": order, "label": dataset.strata.train[order]}
    )
    if partitioner.num_partitions != settings.num_clients:
        raise ValueError(
            f"partitioner-options make {partitioner.num_partitions} clients, "
            f"but num-clients is {settings.num_clients}"
        )
    rows = [
        partitioner.load_partition(client).with_format("arrow")["row"].to_numpy()
        for client in range(settings.num_clients)
    ]
    if not all(map(len, rows)):
        raise ValueError(f"partitioner {settings.split} leaves a client empty; lower num-clients")
    return Clients(rows)
