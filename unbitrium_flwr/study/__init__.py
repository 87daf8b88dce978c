"""Studies: from a config file to stored results and a report."""

from typing import TYPE_CHECKING

from unbitrium_flwr._lazy import lazy_exports

if TYPE_CHECKING:
    from unbitrium_flwr.study.api import run_study
    from unbitrium_flwr.study.report import write_report
    from unbitrium_flwr.study.results import load_rounds

__all__ = ["load_rounds", "run_study", "write_report"]

# Loaded on first use: a study starts Flower before it imports pandas and matplotlib.
__getattr__ = lazy_exports(
    __name__, {"load_rounds": "results", "run_study": "api", "write_report": "report"}
)
