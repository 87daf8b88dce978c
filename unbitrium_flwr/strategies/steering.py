"""Apply the watch and the controller to a wrapper's rounds, and say what they decide."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from unbitrium_flwr.control import DriftController, Signal
from unbitrium_flwr.control.collapse import Vitals, weight_share
from unbitrium_flwr.control.controller import ControlState
from unbitrium_flwr.control.keys import APPLIED_EPOCHS, APPLIED_LR, APPLIED_MU
from unbitrium_flwr.control.small_start import small_start_scale
from unbitrium_flwr.control.watch import PATIENCE, Watch
from unbitrium_flwr.metrics import DriftSummary, Severity
from unbitrium_flwr.strategies.report import Reporter, logger
from unbitrium_flwr.strategies.traits import Traits

Model = dict[str, bytes]

_LOSS_KEYS = ("train-loss", "train_loss", "loss")
_HOW_TO_OBEY = "Have them read the config with unbitrium_flwr.training.LocalSettings."


@dataclass(frozen=True)
class Observation:
    """A round, for judging. `summary` is None if there is none, or it may not be used."""

    summary: DriftSummary | None
    tame_mean: float  # without wild clients
    diverged_share: float
    reports: Sequence[tuple[float, Mapping[str, Any]]]  # each reply's weight and metrics


@dataclass(frozen=True)
class Verdict:
    """What becomes of a round. One that is not kept may bring back an earlier `model`."""

    keep: bool
    model: Model | None
    metrics: dict[str, float]


class Steering:
    """The state of one wrapper's watch and controller."""

    def __init__(
        self,
        controller: DriftController | None,
        early_stopping: bool | None,
        edges: tuple[float, ...],
        traits: Traits,
        reporter: Reporter,
    ) -> None:
        if not isinstance(controller, DriftController | None):
            raise TypeError(f"controller must be a DriftController instance, got {controller!r}")
        if controller and traits.private and not controller.allow_dp:
            raise ValueError(
                "Steering by drift, which gets no noise, would void the differential-privacy "
                "guarantee. Pass DriftController(allow_dp=True) to accept that."
            )
        self.controller = controller
        if early_stopping is None:  # A stop is a decision without noise, too.
            early_stopping = controller is not None or not traits.private
        self._stops, self._edges = early_stopping, edges
        self._traits, self._reporter = traits, reporter
        self._started = False
        self.watch, self._control = Watch(), ControlState()
        self._own: dict[str, Any] = {}
        self._expected: dict[str, float] = {}
        self._clients_lr: float | None = None
        self._matrices: set[str] = set()
        self._vitals = Vitals()
        self.fallback: Model | None = None
        self.stop_reason: str | None = None

    def begin(self, trained: Mapping[str, np.ndarray]) -> None:
        """Look at the model that goes out."""
        self._matrices = {name for name, array in trained.items() if array.ndim > 1}
        if not self._started:
            self._started, self.watch = True, Watch(small_start_scale(trained.values()))

    def changes(self, config: Mapping[str, Any], *, fit_api: bool) -> dict[str, float]:
        """Return what to change in a client's config, and note the user's own settings."""
        if self.controller is None:
            return {}
        keys = self.controller.keys
        mu_key = next((key for key in keys.mu_names if key in config), keys.mu_names[fit_api])
        self._own = {
            "lr": float(config[keys.lr]) if keys.lr in config else self._clients_lr,
            "epochs": int(config[keys.epochs]) if keys.epochs in config else None,
            "mu": float(config.get(mu_key, 0.0)),
        }
        changes = self.controller.changes(self._control, config, mu_key, self._clients_lr)
        echoes = {keys.lr: APPLIED_LR, keys.epochs: APPLIED_EPOCHS, mu_key: APPLIED_MU}
        self._expected = {echoes[key]: value for key, value in changes.items() if key in echoes}
        return changes

    def judge(self, server_round: int, seen: Observation, sent: Model, norm: float) -> Verdict:
        """Decide what becomes of a round that started from `sent`, whose norm is `norm`."""
        # Without a controller, the replies that are left still make a model.
        diverged = seen.diverged_share > 0.5 if self.controller else seen.diverged_share == 1
        if not diverged and seen.summary is None:
            return Verdict(True, None, self._control_metrics(discard=False, undo=False))
        drift = None if diverged else seen.tame_mean
        before = self.watch
        mean_of_all = seen.summary.mean if seen.summary else 0.0
        self.watch, good = before.step(norm, drift, mean_of_all, self._edges)
        share = weight_share(seen.summary.layers, self._matrices) if seen.summary else None
        collapsed = self.fallback is not None and self._vitals.has_collapsed(share)
        alive = not (collapsed or self._vitals.is_sagging(share))
        fallback = sent if (good and alive) or self.fallback is None else self.fallback

        metrics: dict[str, float] = {}
        signal = None
        if self.controller and (drift is None or norm):
            relative = math.inf if drift is None else drift / before.yardstick(norm, drift)
            signal = replace(self._signal(seen, relative), collapsed=collapsed)
            metrics["control-confirmed"] = self._steer(server_round, self.controller, signal, seen)
        trying = signal is not None and self._control.decision.discard
        hopeless = self._stops and self.watch.strikes > 0 and not trying
        discard = trying or (hopeless and self.controller is not None)
        undo = trying and (collapsed or (before.unproven and not good)) and self._can_undo()
        metrics |= self._control_metrics(discard, undo)
        if signal is not None:
            self._log_decision(server_round, signal, discard, undo)

        if undo and before.unproven:
            self.watch = Watch(before.small_start)
        if undo or collapsed:
            self._vitals = Vitals()
        elif signal is not None and not discard and self._traits.plain_average:
            self._vitals = self._vitals.after_keeping(share, signal.severity >= Severity.MODERATE)
        self.fallback = fallback if self.watch.needs_fallback or self._vitals.share else None
        if hopeless and self.watch.strikes >= PATIENCE:
            self._stop(
                server_round, non_finite=drift is None, confirmed=metrics.get("control-confirmed")
            )
            return Verdict(False, fallback, metrics | {"drift-stopped": 1})
        return Verdict(not discard, fallback if undo else None, metrics)

    def _can_undo(self) -> bool:
        """Say whether kept rounds, which this one shows to be bad, are worth another try."""
        lowest = self.controller.min_lr_scale if self.controller else 1
        return self._traits.plain_average and lowest < self._control.decision.lr_scale < 1

    def _signal(self, seen: Observation, relative: float) -> Signal:
        summary = seen.summary
        losses = [
            (weight, loss)
            for weight, report in seen.reports
            if weight and (loss := _number(report, *_LOSS_KEYS)) is not None
        ]
        root = math.hypot(summary.mean, summary.std) if summary else 0.0
        total = sum(weight for weight, _ in losses)
        return Signal(
            drift=relative,
            mean_square=root * root or None,
            diverged_share=seen.diverged_share,
            loss=math.fsum(weight / total * loss for weight, loss in losses) if losses else None,
            edges=self._edges,
            **self._own,
        )

    def _steer(
        self, server_round: int, controller: DriftController, signal: Signal, seen: Observation
    ) -> float:
        """Update the controller, and return the share of clients that confirmed its settings."""
        last = self._control
        confirming = [report for _, report in seen.reports if self._confirms(report)]
        share = len(confirming) / max(len(seen.reports), 1)
        if confirming:
            fastest = max(report[APPLIED_LR] for report in confirming)
            self._clients_lr = fastest / last.decision.lr_scale
            signal = replace(signal, lr=signal.lr or self._clients_lr)
        self._control = controller.update(last, signal, confirmed=share > 0.5)
        if self._control.ignored and not last.ignored:
            logger.warning(
                "Controller, round %s: the clients ignore its settings: they do not confirm "
                "them, and their drift does not fall. %s",
                *(server_round, _HOW_TO_OBEY),
            )
        elif seen.reports and share <= 0.5 and not last.decision.is_neutral:
            text = f"Most clients do not confirm the controller's settings. {_HOW_TO_OBEY}"
            self._reporter.warn("unconfirmed", text)
        return share

    def _confirms(self, report: Mapping[str, Any]) -> bool:
        return _number(report, APPLIED_LR) is not None and all(
            math.isclose(_number(report, key) or 0.0, value, rel_tol=1e-6)
            for key, value in self._expected.items()
        )

    def _control_metrics(self, discard: bool, undo: bool) -> dict[str, float]:
        if self.controller is None:
            return {}
        decision = self._control.decision
        return {
            "control-discarded": int(discard),
            "control-rolled-back": int(undo),
            "control-lr-scale": decision.lr_scale,
            "control-epochs-scale": decision.epochs_scale,
            "control-mu": self._own.get("mu", 0.0) if decision.mu is None else decision.mu,
            "control-ignored": int(self._control.ignored),
        }

    def _log_decision(self, server_round: int, signal: Signal, discard: bool, undo: bool) -> None:
        decision = self._control.decision
        cause = (
            f"{signal.severity.label} drift" if signal.drift < math.inf else "most clients diverged"
        )
        if self.watch.small_start and signal.drift < math.inf:
            cause += " for a model that starts small"
        if signal.collapsed:
            cause += ", which has left the weights: the network has died"
        if 0 < signal.diverged_share <= 0.5:
            cause += f", {signal.diverged_share:.0%} of the clients diverged"
        fate = "discarded" if discard else "kept"
        if undo:
            fate += ", and the last good model is back"
        if self._control.gave_up and not discard:
            fate += ", as steering has not helped"
        levers = [
            f"lr x{decision.lr_scale:.3g}" if decision.lr_scale != 1 else "",
            f"epochs x{decision.epochs_scale:.3g}" if decision.epochs_scale != 1 else "",
            f"mu {decision.mu:.3g}" if decision.mu is not None else "",
        ]
        settings = ", ".join(filter(None, levers)) or "your own settings"
        logger.info(
            "Controller, round %s: %s; round %s; next: %s", server_round, cause, fate, settings
        )

    def _stop(self, server_round: int, non_finite: bool, confirmed: float | None) -> None:
        what = "the clients' models became NaN or infinite" if non_finite else "drift exploded"
        if self.controller is None:
            advice = "Lower the learning rate, or add a DriftController."
        elif (confirmed or 0) > 0.5:
            advice = "The controller's settings did not help."
        else:
            advice = f"The clients seem to ignore the controller's settings. {_HOW_TO_OBEY}"
        self.stop_reason = (
            f"{what}, and training had not recovered by round {server_round}. {advice}"
        )
        logger.warning("Stopping with the last good model: %s", self.stop_reason)

    def state_dict(self) -> dict[str, Any]:
        """Return the state, but for `fallback`, as JSON-able values."""
        return {
            "watch": asdict(self.watch) if self._started else None,
            "control": self._control.to_dict(),
            "clients-lr": self._clients_lr,
            "vitals": asdict(self._vitals),
            "stop-reason": self.stop_reason,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the result of `state_dict`."""
        self.watch, self._started = Watch(**state["watch"] or {}), state["watch"] is not None
        self._control = ControlState.from_dict(state["control"])
        self._clients_lr, self.stop_reason = state["clients-lr"], state["stop-reason"]
        self._vitals = Vitals(**state.get("vitals", {}))


def _number(report: Mapping[str, Any], *keys: str) -> float | None:
    value = next((report[key] for key in keys if key in report), None)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
