"""What a policy sees, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from unbitrium_flwr.metrics import BAND_EDGES, Severity


@dataclass(frozen=True, kw_only=True)
class Signal:
    """A round as a policy sees it: aggregates only.

    Attributes
    ----------
    drift : float
        Mean relative drift; infinite if most clients diverged. Where the clients' drift is
        hidden, the distance that the global model moved, over its norm.
    harm : float
        0 unless rounds have been shown to do harm; then the relative step that began it.
        Discarding such a round also brings back the last good model.
    mean_square : float or None
        The mean of the squared absolute drifts.
    diverged_share : float
        The share of replies that were not finite.
    loss : float or None
        The clients' mean training loss, if they report one.
    lr, epochs, mu
        The user's own settings for the round; None where the server does not know them.
    edges : tuple of 4 floats
        Where Low, Moderate, High and Severe begin.
    """

    drift: float
    harm: float = 0.0
    mean_square: float | None = None
    diverged_share: float = 0.0
    loss: float | None = None
    lr: float | None = None
    epochs: int | None = None
    mu: float = 0.0
    edges: tuple[float, ...] = BAND_EDGES

    @property
    def severity(self) -> Severity:
        """The band of `drift`."""
        return Severity.of(self.drift, self.edges)


@dataclass(frozen=True, kw_only=True)
class Decision:
    """Whether to discard the round, and the next round's settings.

    Attributes
    ----------
    discard : bool
        Keep the round from the global model.
    lr_scale, epochs_scale : float
        Factors on the user's own learning rate and epochs, so that a schedule still applies.
    mu : float or None
        The proximal weight; None leaves the user's own.
    memory : mapping of str to float
        Whatever else the policy wants back next round. It is saved with the state.
    """

    discard: bool = False
    lr_scale: float = 1.0
    epochs_scale: float = 1.0
    mu: float | None = None
    memory: Mapping[str, float] = field(default_factory=dict)

    @property
    def settings(self) -> tuple[float, float, float | None]:
        """The three levers."""
        return self.lr_scale, self.epochs_scale, self.mu

    @property
    def is_neutral(self) -> bool:
        """Whether the user's own settings stand."""
        return self.settings == (1.0, 1.0, None)


Policy = Callable[[Signal, Decision], Decision]
"""A pure function from the round and the last decision to the next decision."""
