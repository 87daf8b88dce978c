"""Facts that Flower gives a strategy no way to ask for, read from the calls that led to it."""

import inspect
from collections.abc import Iterator
from typing import Any

from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow


def _flowers_variables(name: str) -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        in_flower = frame.f_globals.get("__name__", "").partition(".")[0] == "flwr"
        if in_flower and name in frame.f_locals:
            yield frame.f_locals[name]


def is_called_by(classes: tuple[type, ...]) -> bool:
    """Say whether the current call came through an instance of one of Flower's classes."""
    return any(isinstance(caller, classes) for caller in _flowers_variables("self"))


def secure_workflow() -> SecAggPlusWorkflow | None:
    """Return the secure aggregation that the current call came through, if any."""
    return next((c for c in _flowers_variables("self") if isinstance(c, SecAggPlusWorkflow)), None)


def planned_rounds() -> int | None:
    """Return the number of rounds of Flower's loop, if the current call comes from one."""
    contexts = (c for c in _flowers_variables("context") if isinstance(c, LegacyContext))
    in_workflow = next((context.config.num_rounds for context in contexts), None)
    return next(_flowers_variables("num_rounds"), in_workflow)
