"""See what a user's function or class takes."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, even if an annotation names what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
