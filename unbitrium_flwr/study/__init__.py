"""Studies: from a config file to stored results and a report."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unbitrium_flwr._extras import needs_simulation_extra

if TYPE_CHECKING:
    from unbitrium_flwr.study.api import run_study
    from unbitrium_flwr.study.report import write_report
    from unbitrium_flwr.study.results import load_rounds

__all__ = ["load_rounds", "run_study", "write_report"]

# Loaded on first use: a study starts Flower before it imports pandas and matplotlib.
_MODULES = {"load_rounds": "results", "run_study": "api", "write_report": "report"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_simulation_extra(name):
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
