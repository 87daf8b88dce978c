"""Start a study's processes, keep them private, and end them."""

from typing import TYPE_CHECKING

from unbitrium_flwr._lazy import lazy_exports

if TYPE_CHECKING:
    from unbitrium_flwr.study.launch.engine import Engine, launched

__all__ = ["Engine", "launched"]

# Lazy, because the supervisor starts from this package and needs no Flower.
__getattr__ = lazy_exports(__name__, dict.fromkeys(__all__, "engine"))
