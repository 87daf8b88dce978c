"""A run's strategy: built from its settings, given seeded cohorts, measured, and checkpointed."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from unbitrium_flwr.algorithms import TITLES, ServerRule
from unbitrium_flwr.app.job import Job, Stream, random_stream
from unbitrium_flwr.app.logs import logger
from unbitrium_flwr.app.runs.federation import Federation
from unbitrium_flwr.control import DriftController
from unbitrium_flwr.control.presets import CONTROLLERS
from unbitrium_flwr.strategies import DriftStrategy
from unbitrium_flwr.strategies.flower.records import to_record, to_tensors, view_array
from unbitrium_flwr.strategies.flower.sampling import configure_cohort
from unbitrium_flwr.strategies.flower.state import STRUCTURE, StrategyState, UnsavableStateError
from unbitrium_flwr.strategies.scaffold import Scaffold
from unbitrium_flwr.training.imports import import_function
from unbitrium_flwr.training.seeding import seeded


class _ClientGrid:
    """Shows a strategy the clients as nodes."""

    def __init__(self, clients: int) -> None:
        self._clients = clients

    def get_node_ids(self) -> range:
        return range(self._clients)

    def send_and_receive(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("in a study, a strategy sends only what its configure_train returns")

    push_messages = pull_messages = send_and_receive


class RunStrategy:
    """The algorithm's server part inside a `DriftStrategy`."""

    def __init__(self, job: Job, federation: Federation, untrained: list[str]) -> None:
        self._job, self._settings, self._federation = job, job.settings, federation
        self._untrained, self._warned = untrained, False
        self._build()

    def _build(self) -> None:
        job, untrained, algorithm = self._job, self._untrained, self._job.algorithm()
        with self._seeded(0, 0):
            self._inner = algorithm.build_server(job.settings.algorithm_options)
        if isinstance(self._inner, ServerRule):
            self._inner.untrained = untrained
        self._wrapper = DriftStrategy(
            self._inner,
            controller=build_controller(job.settings.controller, job.host.code_dir),
            early_stopping=job.settings.early_stopping,
            min_clients=job.settings.min_clients,
            exclude=untrained,
        )
        self._state = StrategyState(self._inner)

    @property
    def stop_reason(self) -> str | None:
        """Why the run was stopped early, or None."""
        return self._wrapper.stop_reason

    def configure(self, number: int, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        """Return the messages to the round's cohort."""
        clients, size = len(self._federation.rows), self._federation.cohort_size
        grid, seed = cast(Grid, _ClientGrid(clients)), self._settings.seed
        with self._seeded(number, 0):
            # A strategy may change the record that it is given, which still has to be stored.
            messages = configure_cohort(
                self._wrapper, number, ArrayRecord(dict(arrays)), config, grid, size=size, seed=seed
            )
        nodes = [message.metadata.dst_node_id for message in messages]
        if len(set(nodes)) < len(nodes) or not all(0 <= node < clients for node in nodes):
            raise ValueError("a strategy may send one message a round to each of the grid's nodes")
        return messages

    def aggregate(
        self, number: int, arrays: ArrayRecord, replies: list[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Return the whole next model, and the round's metrics."""
        # Built-in servers draw nothing here, so they need not wait for each other.
        with nullcontext() if self._settings.strategy in TITLES else self._seeded(number, 1):
            new, metrics = self._wrapper.aggregate_train(number, replies)
        new = new or ArrayRecord()
        if unknown := sorted(new.keys() - arrays.keys()):
            raise ValueError(
                f"the strategy returned the array {unknown[0]!r}, which it was not given"
            )
        model = {name: _like(old, new.get(name, old)) for name, old in arrays.items()}
        return ArrayRecord(model), metrics or MetricRecord()

    def forget_rounds(self) -> bool:
        """After a rollback, drop what undone rounds left. Say whether clients have to as well.

        Any other strategy is left alone: its state may be a privacy budget that is spent.
        """
        if isinstance(self._inner, ServerRule):
            state, fallback = self._wrapper.state_dict(), self._wrapper.fallback
            self._build()
            self._wrapper.load_state_dict(state, fallback)
        known = isinstance(self._inner, ServerRule) or self._settings.strategy in TITLES
        return known and self._job.algorithm().app is None

    def save(self) -> tuple[dict[str, Any], RecordDict]:
        """Return the state, as values for JSON and as records."""
        values: dict[str, Any] = {"strategy": self._wrapper.state_dict()}
        try:
            records = self._inner.state() if type(self._inner) is Scaffold else self._state.save()
        except UnsavableStateError as error:
            values["unsaved"], records = str(error), RecordDict()
            if not self._warned:
                self._warned = True
                logger.warning("If interrupted, this run will start again: %s", _advice(error))
        if self._wrapper.fallback is not None:
            records["fallback"] = to_record(self._wrapper.fallback)
        return values, records

    def restore(self, values: Mapping[str, Any], records: RecordDict) -> None:
        """Continue from the result of `save`. After a ValueError, build another."""
        if "unsaved" in values:
            raise UnsavableStateError(_advice(values["unsaved"]))
        fallback = to_tensors(records.array_records["fallback"]) if "fallback" in records else None
        self._wrapper.load_state_dict(values["strategy"], fallback)
        if type(self._inner) is Scaffold:
            self._inner.restore(records)
        elif STRUCTURE in records:  # Format 1 knew no other strategy with a state.
            self._state.load(records)

    def _seeded(self, number: int, step: int) -> AbstractContextManager[None]:
        return seeded(random_stream(self._settings.seed, Stream.SERVER, number, step))


def _advice(cause: object) -> str:
    return (
        f"the strategy's state cannot be saved, since {cause}. Keep numbers and arrays in its "
        "attributes, or give it state_dict() and load_state_dict(state)"
    )


def _like(old: Array, new: Array) -> Array:
    """Flower's averages turn counters into floats, and ten ones into 0.9999."""
    if new.dtype == old.dtype:
        return new
    values = view_array(new)
    return Array(np.asarray(values if "float" in old.dtype else np.rint(values), old.dtype))


def build_controller(name: str, code_dir: str) -> DriftController | None:
    """Build a controller by name, or call the user's `module:function()`."""
    if name == "off":
        return None
    controller = (CONTROLLERS[name] if name in CONTROLLERS else import_function(name, code_dir))()
    if not isinstance(controller, DriftController):
        raise ValueError(f"{name} must return a DriftController, not {type(controller).__name__}")
    return controller
