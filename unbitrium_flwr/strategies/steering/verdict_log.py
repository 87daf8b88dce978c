"""Tell what was decided about a round, as metrics and in the log."""

from unbitrium_flwr.control import DriftController
from unbitrium_flwr.control.verdict import Fate, Memory, Observation, Verdict
from unbitrium_flwr.strategies.reporting import Reporter, logger

_HOW_TO_OBEY = "Have them read the config with unbitrium_flwr.training.LocalSettings."


def metrics(
    controller: DriftController | None,
    memory: Memory,
    seen: Observation,
    verdict: Verdict,
    confirmed: float,
) -> dict[str, float]:
    """Return the round's decisions, with the settings of the next."""
    flag = {Fate.STOPPED: "drift-stopped", Fate.WITHHELD: "drift-withheld"}.get(verdict.fate)
    told: dict[str, float] = {flag: 1} if flag else {}
    if controller is None:
        return told
    decision = memory.control.decision
    told |= {
        "control-discarded": int(verdict.fate in (Fate.DISCARDED, Fate.UNDONE, Fate.STOPPED)),
        "control-rolled-back": int(verdict.fate is Fate.UNDONE and verdict.finding.holds_older),
        "control-lr-scale": decision.lr_scale,
        "control-epochs-scale": decision.epochs_scale,
        "control-mu": seen.signal.mu if decision.mu is None else decision.mu,
        "control-confirmed": confirmed,
        "control-ignored": int(memory.control.ignored),
    }
    if controller.acceleration:
        told["control-momentum"] = memory.pace.momentum
        told["control-averaging"] = memory.pace.averaging
        if seen.agreement is not None:
            told["control-agreement"] = seen.agreement
    return told


def log(
    server_round: int,
    controller: DriftController | None,
    before: Memory,
    after: Memory,
    verdict: Verdict,
    reporter: Reporter,
) -> None:
    """Log a controller's decision in one line, and warn of a withheld model."""
    if verdict.fate is Fate.WITHHELD:
        reporter.warn(
            "withheld",
            f"Round {server_round}: the model seems to have exploded or died. Training goes on "
            "from it, but the last good model is returned until it recovers.",
        )
    else:
        reporter.resolved("withheld")
    if controller is None or not (verdict.signal or controller.acceleration):
        return
    if after.control.ignored and not before.control.ignored:
        logger.warning(
            "Controller, round %s: the clients ignore its settings: they do not confirm them, and "
            "their drift does not fall. %s",
            *(server_round, _HOW_TO_OBEY),
        )
    logger.info("Controller, round %s: %s", server_round, in_words(after, verdict))


def in_words(after: Memory, verdict: Verdict) -> str:
    """Describe a controller's decision."""
    harm, decision, pace = verdict.finding.harm, after.control.decision, after.pace
    parts = []
    if harm or verdict.signal:
        parts.append(harm.value if harm else f"{verdict.signal.severity.label} drift")  # type: ignore[union-attr]
    fate = "round kept" if verdict.fate in (Fate.KEPT, Fate.WITHHELD) else "round discarded"
    if verdict.fate is Fate.UNDONE and verdict.finding.holds_older:
        fate += ", and the last good model is back"
    elif after.control.gave_up and harm:
        fate += ", and steering has not helped"
    levers = [
        f"lr x{decision.lr_scale:.3g}" if decision.lr_scale != 1 else "",
        f"epochs x{decision.epochs_scale:.3g}" if decision.epochs_scale != 1 else "",
        f"mu {decision.mu:.3g}" if decision.mu is not None else "",
        f"momentum {pace.momentum:.2f}" if pace.momentum else "",
        f"averaging {pace.averaging:.2f}" if pace.averaging else "",
    ]
    parts += [fate, f"next: {', '.join(filter(None, levers)) or 'your own settings'}"]
    return "; ".join(parts)


def stop(
    server_round: int, controller: DriftController | None, seen: Observation, verdict: Verdict
) -> str:
    """Log why training stops, and return that."""
    if controller is None:
        advice = "Lower the learning rate, or add a DriftController."
    elif seen.confirmed:
        advice = "The controller's settings did not help."
    else:
        advice = f"The clients seem to ignore the controller's settings. {_HOW_TO_OBEY}"
    what = verdict.finding.harm.value if verdict.finding.harm else "the model exploded"
    reason = f"{what}, and training had not recovered by round {server_round}. {advice}"
    logger.warning("Stopping with the last good model: %s", reason)
    return reason
