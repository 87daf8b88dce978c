"""Carry out a manifest's runs, many at a time."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import ceil
from pathlib import Path

from unbitrium_flwr.app.inputs import InputLoader, RunInputs
from unbitrium_flwr.app.job import Job
from unbitrium_flwr.app.logs import logger
from unbitrium_flwr.app.runs.run import Row, Run
from unbitrium_flwr.app.settings import Host, RunSettings
from unbitrium_flwr.app.transport.dispatcher import ASSIGN_GPUS, Capacity, Dispatcher
from unbitrium_flwr.app.transport.hosting import HostedClients
from unbitrium_flwr.results.launches import describe_launch
from unbitrium_flwr.results.manifest import Manifest, PlannedRun
from unbitrium_flwr.results.tuning import due_runs
from unbitrium_flwr.training.user_errors import showing_users_line

# Runs in flight hide Flower's polling and each other's aggregation.
MAX_RUNS_IN_FLIGHT = 24
_REPLY_BYTES_IN_FLIGHT = 2**30


class Schedule:
    """Loads and checks every run's inputs when it is made, so that mistakes show at once."""

    def __init__(self, manifest: Manifest, out: Path) -> None:
        self._manifest, self._out = manifest, out
        self._host = Host.parse(manifest.host)
        self._loader = InputLoader(self._host, manifest.data)
        self._inputs: dict[str, RunInputs] = {}
        for planned in manifest.runs:
            inputs = self._loader.load(RunSettings.parse_stored(planned.settings))
            planned.store(out).check_inputs(inputs.fingerprints)
            self._inputs[planned.folder_name] = inputs
        self._active: list[HostedClients] = []
        self._bytes_in_flight = 0
        self._changed = threading.Condition()
        self._launch_recorded = False

    def execute(
        self, dispatcher: Dispatcher, capacity: Capacity, on_round: Callable[[Row], None]
    ) -> None:
        """Run what is unfinished. The first failure ends all runs; each can be resumed."""
        failures: list[Exception] = []
        if capacity.unassigned_gpu and self._host.device == "auto":
            logger.warning("Workers train on CPUs, since they have no GPU. %s", ASSIGN_GPUS)

        def attempt(planned: PlannedRun, inputs: RunInputs) -> None:
            threading.current_thread().name = planned.label
            try:
                if not failures:
                    with showing_users_line():
                        self._execute_one(planned, inputs, dispatcher, capacity, on_round)
            except Exception as error:
                failures.append(error)
                dispatcher.cancel()

        while due := due_runs(self._manifest, self._out):  # Trials first, then the winners.
            with ThreadPoolExecutor(max(MAX_RUNS_IN_FLIGHT, 2 * capacity.workers)) as threads:
                for planned in due:
                    threads.submit(attempt, planned, self._inputs[planned.folder_name])
            if failures:
                raise failures[0]

    def _execute_one(
        self,
        planned: PlannedRun,
        inputs: RunInputs,
        dispatcher: Dispatcher,
        capacity: Capacity,
        on_round: Callable[[Row], None],
    ) -> None:
        store = planned.store(self._out)
        job = Job(
            settings=RunSettings.parse_stored(planned.settings),
            host=self._host,
            data_fingerprint=inputs.fingerprints["data"],
        )
        hosted = HostedClients(dispatcher, job, inputs.clients)
        run = Run(hosted, store, on_round)
        reply_bytes = run.model_bytes * hosted.federation.cohort_size
        with self._admitted(hosted, reply_bytes, capacity.workers):
            self._record_launch(capacity.workers, run.device)
            if not run.resume():
                inputs.record_in(store, hosted.scorer.description())
            run.execute()

    @contextmanager
    def _admitted(self, hosted: HostedClients, reply_bytes: int, workers: int) -> Iterator[None]:
        """Wait until the run's replies fit in memory, and share the workers out."""
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    not self._active
                    or self._bytes_in_flight + reply_bytes <= _REPLY_BYTES_IN_FLIGHT
                )
            )
            self._active.append(hosted)
            self._bytes_in_flight += reply_bytes
            self._share_out(workers)
        try:
            yield
        finally:
            with self._changed:
                self._active.remove(hosted)
                self._bytes_in_flight -= reply_bytes
                self._share_out(workers)
                self._changed.notify_all()

    def _share_out(self, workers: int) -> None:
        # Two messages a worker keep it busy; more only add overhead.
        for hosted in self._active:
            hosted.lanes = min(workers, ceil(2 * workers / len(self._active)))

    def _record_launch(self, workers: int, device: str) -> None:
        with self._changed:
            if not self._launch_recorded:
                launch = describe_launch(workers, device, self._loader.data_fingerprints)
                self._manifest.record_launch(launch, self._out)
                self._launch_recorded = True
