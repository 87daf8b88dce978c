"""Studies: from a config file to stored results and a report."""

from typing import TYPE_CHECKING

from unbitrium_flwr._lazy import lazy_exports

if TYPE_CHECKING:
    from unbitrium_flwr.app.checks.contract import check_algorithm
    from unbitrium_flwr.report.page import write_report
    from unbitrium_flwr.report.runs import load_rounds
    from unbitrium_flwr.study.api import run_study

__all__ = ["check_algorithm", "load_rounds", "run_study", "write_report"]

# Loaded on first use: a study starts Flower before it imports pandas and matplotlib.
__getattr__ = lazy_exports(
    "unbitrium_flwr",
    {
        "check_algorithm": "app.checks.contract",
        "load_rounds": "report.runs",
        "run_study": "study.api",
        "write_report": "report.page",
    },
)
