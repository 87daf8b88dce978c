"""Turn a missing optional dependency into the line that installs it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class MissingExtraError(ModuleNotFoundError):
    """A part of the package was used without its extra."""


@contextmanager
def needs_extra(part: str, extra: str) -> Iterator[None]:
    """Wrap the imports that only an extra provides."""
    try:
        yield
    except MissingExtraError:
        raise
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{part} needs {error.name}. In a clone of unbitrium-flwr, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from error


def needs_simulation_extra(part: str) -> AbstractContextManager[None]:
    """Wrap the imports that only the `simulation` extra provides."""
    return needs_extra(part, "simulation")
