"""Two facts that Flower gives a strategy no way to ask for, read from the calls that led to it."""

import inspect
from collections.abc import Iterator
from typing import Any


def _flowers_variables(name: str) -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        in_flower = frame.f_globals.get("__name__", "").partition(".")[0] == "flwr"
        if in_flower and name in frame.f_locals:
            yield frame.f_locals[name]


def is_called_by(classes: tuple[type, ...]) -> bool:
    """Say whether the current call came through an instance of one of Flower's classes."""
    return any(isinstance(caller, classes) for caller in _flowers_variables("self"))


def is_last_round(server_round: int) -> bool:
    """Say whether Flower's loop, if the current call comes from one, ends after this round."""
    return server_round in _flowers_variables("num_rounds")
