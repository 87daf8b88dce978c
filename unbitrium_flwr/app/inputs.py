"""Load and check what each planned run is given, before any of them starts."""

import hashlib
import importlib.machinery
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unbitrium_flwr.app.clients import Clients, split_among_clients
from unbitrium_flwr.app.job import decode_data
from unbitrium_flwr.app.settings import Host, RunSettings
from unbitrium_flwr.results.manifest import Manifest
from unbitrium_flwr.results.store import RunStore
from unbitrium_flwr.training.data.cache import open_shared, share
from unbitrium_flwr.training.data.sources import is_generated

_SPLIT_SETTINGS = {
    "seed",
    "num_clients",
    "partitioner",
    "partitioner_options",
    "mixture",
    "client_sizes",
    "use_all_rows",
    "follow_frequencies",
    "with_replacement",
    "min_client_size",
}


@dataclass(frozen=True)
class RunInputs:
    """A run's data and clients."""

    fingerprints: dict[str, str]
    clients: Clients

    @property
    def test_size(self) -> int:
        """The number of test rows."""
        return len(open_shared(self.fingerprints["data"]).test_labels)

    def record_in(self, store: RunStore) -> None:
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
        store.begin(about, tables)


class InputLoader:
    """Decodes each data set once, and makes each partition once, for all arms."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.data_fingerprints: dict[str, str] = {}
        self._partitions: dict[tuple[str, str], tuple[Clients, str]] = {}

    def load(self, settings: RunSettings) -> RunInputs:
        """Return a run's inputs."""
        source = settings.dataset
        if is_generated(source):
            source += f", seed {settings.seed}, {settings.num_clients or 'default'} clients"
        if source not in self.data_fingerprints:
            self.data_fingerprints[source] = share(decode_data(settings, self._host))
        data = self.data_fingerprints[source]

        key = (data, settings.model_dump_json(include=_SPLIT_SETTINGS))
        if key not in self._partitions:
            clients = split_among_clients(open_shared(data), settings)
            self._partitions[key] = clients, clients.fingerprint()
        clients, partition = self._partitions[key]
        code = _code_fingerprints(settings, self._host.code_dir)
        return RunInputs({"data": data, "partition": partition, **code}, clients)


def check_stored_inputs(manifest: Manifest, out: Path) -> None:
    """Refuse to go on if a stored run came from other data, clients or code than today's."""
    loader = InputLoader(Host.parse(manifest.host))
    for run in manifest.runs:
        if (store := run.store(out)).has_results():
            store.check_inputs(loader.load(RunSettings.parse_stored(run.settings)).fingerprints)


def _code_fingerprints(settings: RunSettings, code_dir: str) -> dict[str, str]:
    """Hash the files of a user's model and controller, without importing them."""
    paths = {"model's file": settings.model, "controller's file": settings.controller}
    return {
        what: hashlib.sha256(source_file(path, code_dir).read_bytes()).hexdigest()
        for what, path in paths.items()
        if ":" in path
    }


def source_file(import_path: str, code_dir: str) -> Path:
    """Return the file behind `module:name`."""
    places: list[str] | None = [code_dir, *sys.path]
    spec = None
    for part in import_path.partition(":")[0].split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, places or [])
        places = list(spec.submodule_search_locations or []) if spec else None
    if spec is None or spec.origin is None:
        raise ValueError(
            f"cannot find the module of {import_path!r} in {Path(code_dir).absolute()}"
        )
    return Path(spec.origin)
