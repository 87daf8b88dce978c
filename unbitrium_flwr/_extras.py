"""Turn a missing optional dependency into the line that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ModuleNotFoundError):
    """A part of the package was used without the `simulation` extra."""


@contextmanager
def needs_simulation_extra(part: str) -> Iterator[None]:
    """Wrap the imports that only the `simulation` extra provides."""
    try:
        yield
    except MissingExtraError:
        raise
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{part} needs {error.name}. In a clone of unbitrium-flwr, run: "
            'pip install ".[simulation]"',
            name=error.name,
        ) from error
