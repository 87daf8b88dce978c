"""Load and check what each planned run is given, before any of them starts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unbitrium_flwr.app.clients import Clients, split_among_clients
from unbitrium_flwr.app.job import decode_data
from unbitrium_flwr.app.settings import MODM_ONLY, Host, RunSettings
from unbitrium_flwr.app.user_code import code_fingerprints
from unbitrium_flwr.results.store import RunStore
from unbitrium_flwr.training.data.cache import is_shared, open_shared, share
from unbitrium_flwr.training.data.sources import is_generated
from unbitrium_flwr.training.user_errors import showing_users_line

_READING_SETTINGS = {
    "task",
    "pixels",
    "label_column",
    "client_column",
    "split_column",
    "ignore_columns",
}
_SPLIT_SETTINGS = {"seed", "num_clients", "partitioner", "partitioner_options", *MODM_ONLY}


@dataclass(frozen=True)
class RunInputs:
    """A run's data and clients."""

    fingerprints: dict[str, str]
    clients: Clients

    def record_in(self, store: RunStore, scoring: Mapping[str, Any]) -> None:
        """Start the run's folder with a description of its inputs."""
        dataset = open_shared(self.fingerprints["data"])
        tables: dict[str, Any] = {"label-counts": self.clients.label_counts(dataset)}
        if self.clients.components is not None:
            tables["components"] = self.clients.components
        about = {
            "fingerprints": self.fingerprints,
            "class-names": dataset.class_names,
            "training-rows": len(dataset.train_labels),
            "test-rows": len(dataset.test_labels),
            "share-shift": self.clients.share_shift,
        }
        if dataset.client_names is not None:
            about["client-names"] = dataset.client_names
        if dataset.feature_names is not None:
            about["feature-names"] = dataset.feature_names
        store.begin({**about, **scoring}, tables)


class InputLoader:
    """Decodes each data set once, and makes each partition once, for all arms."""

    def __init__(self, host: Host, decoded: Mapping[str, str] | None = None) -> None:
        """`decoded` is an earlier loader's `data_fingerprints`, from this launch."""
        self._host = host
        self.data_fingerprints = {k: v for k, v in (decoded or {}).items() if is_shared(v)}
        self._partitions: dict[tuple[str, str], tuple[Clients, str]] = {}
        self._code: dict[str, dict[str, str]] = {}

    def load(self, settings: RunSettings) -> RunInputs:
        """Return a run's inputs."""
        source = data_source(settings)
        if source not in self.data_fingerprints:
            with showing_users_line():
                self.data_fingerprints[source] = share(decode_data(settings, self._host))
        data = self.data_fingerprints[source]

        key = (data, settings.model_dump_json(include=_SPLIT_SETTINGS))
        if key not in self._partitions:
            clients = split_among_clients(open_shared(data), settings)
            self._partitions[key] = clients, clients.fingerprint()
        clients, partition = self._partitions[key]

        if (paths := repr(settings.import_paths())) not in self._code:
            self._code[paths] = code_fingerprints(settings.import_paths(), self._host.code_dir)
        return RunInputs({"data": data, "partition": partition, **self._code[paths]}, clients)


def data_source(settings: RunSettings) -> str:
    """Name the data set, with all that decides how it is read."""
    parts = [settings.dataset]
    if is_generated(settings.dataset):
        parts += [f"seed {settings.seed}", f"{settings.num_clients or 'default'} clients"]
    reading = settings.model_dump(include=_READING_SETTINGS, exclude_defaults=True)
    return ", ".join([*parts, *(f"{key} {value}" for key, value in reading.items())])
