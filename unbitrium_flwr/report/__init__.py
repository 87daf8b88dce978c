"""From results folders to statistics, tables, figures and one page. It needs no torch or Ray."""

from typing import TYPE_CHECKING

from unbitrium_flwr._lazy import lazy_exports

if TYPE_CHECKING:
    from unbitrium_flwr.report.page import write_report
    from unbitrium_flwr.report.runs import load_rounds

__all__ = ["load_rounds", "write_report"]

__getattr__ = lazy_exports(__name__, {"load_rounds": "runs", "write_report": "page"}, "report")
