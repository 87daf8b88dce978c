"""Point at the user's own line when their code fails."""

import site
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LIBRARIES = (
    Path(__file__).parents[1],
    Path(sysconfig.get_path("stdlib")),
    *map(Path, (*site.getsitepackages(), site.getusersitepackages())),
)


class UserCodeError(ValueError):
    """The user's own code failed."""


@contextmanager
def showing_users_line() -> Iterator[None]:
    """Raise an error that passed through the user's code with their file and line."""
    try:
        yield
    except UserCodeError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            if frames := _users_frames(cause, skip=2 if cause is error else 0):
                last = frames[-1]
                raise UserCodeError(
                    f"{type(cause).__name__}: {cause}\n"
                    f"  {Path(last.filename).name}, line {last.lineno}, in {last.name}: {last.line}"
                ) from error
            cause = cause.__cause__
        raise


def _users_frames(error: BaseException, skip: int) -> list[traceback.FrameSummary]:
    """`skip` leaves out the block that caught the error."""
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)[skip:]
        if Path(frame.filename).is_file()
        and not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
    ]
