"""Start a study's processes, keep them private, and end them."""

from typing import TYPE_CHECKING

from unbitrium_flwr._lazy import lazy_exports

if TYPE_CHECKING:
    from unbitrium_flwr.study.launch.flwr_run import Engine, launched

__all__ = ["Engine", "launched"]

# Lazy, because the supervisor and Ray's head start from this package and need no Flower.
__getattr__ = lazy_exports(__name__, dict.fromkeys(__all__, "flwr_run"))
