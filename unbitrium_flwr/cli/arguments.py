"""Arguments that several commands take."""

import os
from collections.abc import Sequence
from pathlib import Path


def check_output(path: Path, suffixes: Sequence[str], source: str | Path) -> None:
    """Refuse a path that has the wrong suffix, has no folder, or is the command's input."""
    # os.path.isfile, unlike Path.is_file, takes text that is too long to be a path.
    source = os.path.expanduser(source)  # noqa: PTH111
    if path.exists() and os.path.isfile(source) and path.samefile(source):  # noqa: PTH113
        raise ValueError(f"{path} is this command's input. Choose another output file.")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"The name of {path} must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: there is no folder {path.parent}.")


def column_names(text: str) -> list[str]:
    """Split "id, notes" into names."""
    return [name.strip() for name in text.split(",") if name.strip()]
