"""Two published rules for mu, to compare the default policy with."""

from dataclasses import dataclass, replace

from unbitrium_flwr.control.policy import Decision, Signal


@dataclass(frozen=True)
class InverseDriftMu:
    """mu = 1 / E[drift^2]. It feeds on itself, since less drift raises mu.

    Examples
    --------
    >>> InverseDriftMu()(Signal(drift=0.2, mean_square=4.0), Decision()).mu
    0.25
    """

    def __call__(self, signal: Signal, last: Decision) -> Decision:
        """Decide on a round."""
        return replace(last, mu=1 / signal.mean_square) if signal.mean_square else last


@dataclass(frozen=True)
class LossDrivenMu:
    """The FedProx paper's rule: raise mu when the loss rises, lower it after a run of falls.

    Clients report their loss as "train-loss", "train_loss" or "loss".
    """

    step: float = 0.1
    patience: int = 5

    def __post_init__(self) -> None:
        if not (self.step > 0 and self.patience >= 1):
            raise ValueError(f"step must be above 0 and patience 1 or more, got {self}")

    def __call__(self, signal: Signal, last: Decision) -> Decision:
        """Decide on a round."""
        if signal.loss is None:
            if signal.diverged_share:
                return last
            raise ValueError("LossDrivenMu needs clients to report the metric 'train-loss'")
        mu = signal.mu if last.mu is None else last.mu
        before = last.memory.get("loss", signal.loss)
        falls = last.memory.get("falls", 0) + 1 if signal.loss < before else 0
        if signal.loss > before:
            mu += self.step
        elif falls >= self.patience:
            mu, falls = max(0.0, mu - self.step), 0
        return Decision(mu=mu, memory={"loss": signal.loss, "falls": falls})
