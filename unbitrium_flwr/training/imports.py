"""Find a user's own code by its `module:name` path, and see what it takes."""

import importlib
import inspect
import sys
from annotationlib import Format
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


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, even if an annotation names what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
