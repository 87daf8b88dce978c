"""Everything that leaves a round: its metrics and its log lines, under the privacy rules."""

import logging
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from unbitrium_flwr.metrics import DriftSummary, Severity
from unbitrium_flwr.strategies.flower.inbox import Inbox
from unbitrium_flwr.strategies.options import Options
from unbitrium_flwr.strategies.screening import Reply, Screened

# Flower streams this logger to `flwr run --stream` and `flwr log`.
logger = logging.getLogger("flwr")

_SHOWN = 3  # reasons in a line, and senders for a reason
_ERROR_TAIL = 2000  # characters; a traceback ends with its cause
_PRIVATE = (
    "Drift is not reported around a differential-privacy wrapper, since it would get no noise. "
    "drift_noise= releases it within the guarantee, and exact_drift=True outside it."
)
_UNLIKE = (
    "Drift cannot be measured: no reply holds trained floating-point arrays like those that its "
    "client was sent. include= names other arrays to measure."
)


@dataclass(frozen=True)
class Drift:
    """What is known of a round's drift. All but `summary` is for secure aggregation.

    Attributes
    ----------
    step : DriftSummary or None
        Its mean is how far the aggregate moved.
    set_aside : int
        How many clients found that their training had diverged, and sent no update.
    bands : mapping of str to int
        How many clients are in each band.
    """

    summary: DriftSummary | None = None
    step: DriftSummary | None = None
    set_aside: int = 0
    bands: Mapping[str, int] = field(default_factory=dict)
    why_none: str = _UNLIKE


class Reporter:
    """Turns summaries into metrics, and keeps the log from repeating itself."""

    def __init__(self, options: Options, hides_drift: bool) -> None:
        self._options, self._hides_drift = options, hides_drift
        self.baseline: float | None = None  # the unit of normalised drift
        self._said: dict[str, object] = {}

    def round(
        self, server_round: int, inbox: Inbox, screened: Screened, drift: Drift, asked: int
    ) -> tuple[dict[str, float], str | None]:
        """Log a training round. Return its metrics and, if no reply is usable, why."""
        reasons = self.rejections("training", server_round, inbox.replies)
        error = self.errors("training", server_round, inbox.errors)
        accepted, summary = len(screened.replies) - drift.set_aside, drift.summary
        if drift.set_aside:
            text = (
                f"Round {server_round}: {drift.set_aside} client(s) diverged, and sent no update."
            )
            self.warn("set aside", text)
        if accepted and (self._hides_drift or not summary) and not self._options.drift_noise:
            why = _PRIVATE if self._hides_drift else drift.why_none
            self.warn("no drift", why, about=why)
        metrics: dict[str, float] = {}
        if summary and not self._hides_drift:
            metrics |= self._drift(summary)
            if summary.clients >= self._options.min_clients:
                metrics |= {f"drift-band/{band}": count for band, count in drift.bands.items()}
        if (
            drift.step
            and not self._hides_drift
            and (accepted > 1 or self._options.min_clients == 1)
        ):
            metrics |= self.step(drift.step.mean, drift.step.global_norm)
        metrics["drift-clients"] = accepted
        metrics["drift-rejected"] = len(inbox.replies) - accepted
        metrics["drift-failed"] = max(len(inbox.errors), asked - len(inbox.replies))
        _log_round(server_round, metrics)
        failure = "\n".join(filter(None, (reasons, error))) or "no client replied in time"
        return metrics, None if accepted else failure

    def step(self, length: float, norm: float) -> dict[str, float]:
        """Return how far the aggregate moved, unless magnitudes are to stay hidden."""
        relative = {"relative-aggregate-step": length / norm} if norm else {}
        return {} if self._options.normalize_rounds else {"aggregate-step": length, **relative}

    def noised(self, server_round: int, summary: DriftSummary) -> dict[str, float]:
        """Log a summary that has its noise, and return its metrics."""
        if metrics := self._drift(summary):
            logger.info("Round %s, with noise: %s", server_round, " | ".join(_in_words(metrics)))
        return metrics

    def obstacle(self, server_round: int, obstacle: str | None) -> None:
        """Say why a round made no model, if it made none."""
        if obstacle is None:
            self.resolved("obstacle")
        else:
            text = f"Round {server_round}: the global model stays as it is, because {obstacle}."
            self.warn("obstacle", text, about=obstacle)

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

    def errors(self, stage: str, server_round: int, errors: Sequence[str]) -> str:
        """Log the most common of the errors that clients reported, and return it."""
        if not errors:
            self.resolved(f"failed {stage}")
            return ""
        common = Counter(sorted(errors)).most_common(1)[0][0].strip()[-_ERROR_TAIL:]
        text = f"Round {server_round}: {len(errors)} client(s) failed: {common}"
        self.warn(f"failed {stage}", text, about=common.rpartition("\n")[2])
        return common

    def _drift(self, summary: DriftSummary) -> dict[str, float]:
        """Return what may be told of a summary."""
        full = summary.clients >= self._options.min_clients
        if not full:
            self.warn(
                "privacy",
                f"With fewer than {self._options.min_clients} usable replies only mean drift and "
                "severity are reported, and with one reply no drift at all: more would reveal "
                "single clients' drift. Lower min_clients= on the strategy to report it anyway.",
            )
        if summary.clients == 1 and not full:
            return {}
        drifts = {"drift-mean": summary.mean}
        if full:
            drifts |= {"drift-max": summary.max, "drift-std": summary.std}
        layers = summary.layers if full and self._options.by_layer else {}
        by_layer = {f"drift-layer/{name}": mean for name, mean in layers.items()}
        values: dict[str, float | None] = {}
        if self._options.normalize_rounds:
            self.baseline = self.baseline or summary.mean or None
            unit = self.baseline or 1.0  # without a baseline, every drift so far is 0
            values |= {f"normalized-{key}": v / unit for key, v in (drifts | by_layer).items()}
        else:
            values |= drifts
            values |= {f"relative-{key}": summary.relative(v) for key, v in drifts.items()}
            values |= by_layer
        values["drift-severity"] = None if summary.severity is None else int(summary.severity)
        values["drift-dissimilarity"] = summary.dissimilarity if full else None
        return {key: v for key, v in values.items() if v is not None and math.isfinite(v)}


@contextmanager
def held_log() -> Iterator[None]:
    """Log this thread's lines, warnings apart, only once the block has ended without an error."""
    held, thread = [], threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno >= logging.WARNING:
            return True
        held.append(record)
        return False

    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)
    for record in held:
        logger.handle(record)


def _log_round(server_round: int, metrics: Mapping[str, float]) -> None:
    """Log one line from the round's metrics, so that it says no more than they do."""
    counts = (f"{metrics[f'drift-{key}']} {key}" for key in ("clients", "rejected", "failed"))
    logger.info("Round %s: %s", server_round, " | ".join([*_in_words(metrics), ", ".join(counts)]))


def _in_words(metrics: Mapping[str, float]) -> list[str]:
    parts = []
    for prefix in ("", "relative-", "normalized-"):
        keys = {stat: f"{prefix}drift-{stat}" for stat in ("mean", "max", "std")}
        stats = [f"{stat} {metrics[key]:.4g}" for stat, key in keys.items() if key in metrics]
        if stats:
            parts.append(f"{prefix.replace('-', ' ')}drift {', '.join(stats)}")
    if "drift-severity" in metrics:
        parts.append(Severity(int(metrics["drift-severity"])).label)
    if "aggregate-step" in metrics:
        parts.append(f"the aggregate moved {metrics['aggregate-step']:.4g}")
    return parts


def _listed(items: Sequence[str], separator: str) -> str:
    more = [f"{len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return separator.join([*items[:_SHOWN], *more])
