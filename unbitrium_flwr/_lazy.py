"""Load a package's public names on first use, so that importing it costs nothing."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from unbitrium_flwr._extras import needs_extra


def lazy_exports(
    package: str, homes: Mapping[str, str], extra: str = "simulation"
) -> Callable[[str], Any]:
    """Return the package's `__getattr__`. `homes` gives each name's submodule."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with needs_extra(name, extra):
            return getattr(import_module(f"{package}.{homes[name]}"), name)

    return load
