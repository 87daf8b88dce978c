"""What the app prints."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unbitrium_flwr.metrics import Severity

logger = logging.getLogger("flwr")

# Marks the cause of a failure, as JSON, for the command that launched the study.
FAILURE_MARK = "unbitrium-flwr failed: "


def describe_round(row: Mapping[str, Any]) -> str:
    """Return a stored round as one line."""
    parts = [f"round {row['round']:>3}"]
    if "accuracy" in row:
        parts.append(f"accuracy {row['accuracy']:.4f}")
    for title, prefix in (("drift", "drift-"), ("relative", "relative-drift-")):
        values = [f"{s} {row[prefix + s]:.4g}" for s in ("mean", "max", "std") if prefix + s in row]
        if values:
            parts.append(f"{title} {' '.join(values)}")
    if "drift-severity" in row:
        parts.append(f"severity {Severity(row['drift-severity']).label}")
    return " | ".join(parts)


@contextmanager
def tidy_log(name_runs: bool) -> Iterator[None]:
    """Hide the drift line that ours replaces and, with many runs, say which one a line is about."""

    def tidy(record: logging.LogRecord) -> bool:
        if record.levelno <= logging.INFO and record.getMessage().startswith("Round "):
            return False
        run = threading.current_thread().name
        if name_runs and ", seed " in run:
            record.msg, record.args = f"[{run}] {record.getMessage()}", None
        return True

    logger.addFilter(tidy)
    try:
        yield
    finally:
        logger.removeFilter(tidy)
