"""Everything that leaves a round: its metrics and its log lines, under the privacy rules."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from unbitrium_flwr.metrics import DriftSummary
from unbitrium_flwr.strategies.reply import Reply

# Flower streams this logger to `flwr run --stream` and `flwr log`.
logger = logging.getLogger("flwr")

_STATE_VERSION = 1
_SHOWN = 3  # reasons in a line, and senders for a reason
_ERROR_TAIL = 2000  # characters; a traceback ends with its cause


class Reporter:
    """Turns summaries into metrics, and keeps the log from repeating itself."""

    def __init__(self, min_clients: int, by_layer: bool, normalize_rounds: bool) -> None:
        if not isinstance(min_clients, int) or min_clients < 1:
            raise ValueError(f"min_clients must be a whole number, 1 or more, got {min_clients!r}")
        self._min_clients, self._by_layer = min_clients, by_layer
        self._normalize_rounds = normalize_rounds
        self._baseline: float | None = None
        self._said: dict[str, object] = {}

    def warn(self, topic: str, text: str, about: object = None) -> None:
        """Warn once on a topic, and again only when what it is `about` changes."""
        if topic not in self._said or self._said[topic] != about:
            self._said[topic] = about
            logger.warning("%s", text)

    def resolved(self, topic: str) -> None:
        """Note that a trouble has passed, so that its return is worth a warning."""
        self._said.pop(topic, None)

    def rejections(self, stage: str, server_round: int, replies: Sequence[Reply]) -> str:
        """Log why replies were rejected, in one line, and return the reasons."""
        senders = defaultdict(list)
        for reply in replies:
            if reply.fault:
                senders[reply.fault].append(str(reply.sender))
        if not senders:
            self.resolved(f"rejected {stage}")
            return ""
        faults = sorted(senders, key=lambda fault: (-len(senders[fault]), fault))
        reasons = _listed([f"{f} (from {_listed(senders[f], ', ')})" for f in faults], "; ")
        count = sum(map(len, senders.values()))
        text = f"Round {server_round}: rejected {count} of {len(replies)} {stage} replies"
        self.warn(f"rejected {stage}", f"{text}: {reasons}", about=set(faults))
        return reasons

    def errors(self, server_round: int, errors: Sequence[str]) -> str:
        """Log the most common of the errors that clients reported, and return it."""
        if not errors:
            self.resolved("errors")
            return ""
        common = Counter(sorted(errors)).most_common(1)[0][0].strip()[-_ERROR_TAIL:]
        text = f"Round {server_round}: {len(errors)} client(s) failed: {common}"
        self.warn("errors", text, about=common.rpartition("\n")[2])
        return common

    def may_tell(self, summary: DriftSummary) -> bool:
        """Say whether anything may depend on a summary: one reply's is that client's own."""
        return summary.clients > 1 or self._min_clients == 1

    def metrics(self, summary: DriftSummary) -> dict[str, float]:
        """Return what may be told of a summary."""
        full = summary.clients >= self._min_clients
        if not full:
            self.warn(
                "privacy",
                f"With fewer than {self._min_clients} usable replies only mean drift and severity "
                "are reported, and with one reply no drift at all: more would reveal single "
                "clients' drift. Lower min_clients= on the strategy to report it anyway.",
            )
        if not self.may_tell(summary):
            return {}
        drifts = {"drift-mean": summary.mean}
        if full:
            drifts |= {"drift-max": summary.max, "drift-std": summary.std}
        layers = summary.layers if full and self._by_layer else {}
        by_layer = {f"drift-layer/{name}": mean for name, mean in layers.items()}
        values: dict[str, float | None] = {}
        if self._normalize_rounds:
            self._baseline = self._baseline or summary.mean or None
            unit = self._baseline or 1.0  # without a baseline, every drift so far is 0
            values |= {f"normalized-{key}": v / unit for key, v in (drifts | by_layer).items()}
        else:
            values |= drifts
            values |= {f"relative-{key}": summary.relative(v) for key, v in drifts.items()}
            values |= by_layer
        values["drift-severity"] = None if summary.severity is None else int(summary.severity)
        values["drift-dissimilarity"] = summary.dissimilarity if full else None
        return {key: v for key, v in values.items() if v is not None and math.isfinite(v)}

    def state_dict(self) -> dict[str, Any]:
        """Return what later rounds' metrics depend on."""
        return {"version": _STATE_VERSION, "baseline": self._baseline}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict`'s result."""
        baseline = state.get("baseline")
        sound = baseline is None or (isinstance(baseline, int | float) and 0 < baseline < math.inf)
        if state.get("version") != _STATE_VERSION or not sound:
            raise ValueError(f"Not a version {_STATE_VERSION} state of a drift strategy: {state!r}")
        self._baseline = baseline


def log_round(
    server_round: int, metrics: Mapping[str, float], summary: DriftSummary | None
) -> None:
    """Log one line from the round's metrics, so that it says no more than they do."""
    parts = []
    for prefix in ("", "relative-", "normalized-"):
        keys = {stat: f"{prefix}drift-{stat}" for stat in ("mean", "max", "std")}
        stats = [f"{stat} {metrics[key]:.4g}" for stat, key in keys.items() if key in metrics]
        if stats:
            parts.append(f"{prefix.replace('-', ' ')}drift {', '.join(stats)}")
    if summary and summary.severity is not None and "drift-severity" in metrics:
        parts.append(f"{summary.severity.label}: {summary.severity.action}")
    counts = (f"{metrics[f'drift-{key}']} {key}" for key in ("clients", "rejected", "failed"))
    logger.info("Round %s: %s", server_round, " | ".join([*parts, ", ".join(counts)]))


def _listed(items: Sequence[str], separator: str) -> str:
    more = [f"{len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return separator.join([*items[:_SHOWN], *more])
