"""Find a user's own code by its `module:name` path."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def import_function(path: str, folder: str) -> Callable[..., Any]:
    """Import `module:name`, looking in `folder` first."""
    if folder and folder not in sys.path:
        sys.path.insert(0, folder)
    module, _, name = path.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {path!r} from {folder or '.'}: {error}") from error
