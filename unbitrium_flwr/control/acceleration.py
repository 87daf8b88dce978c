"""Look-ahead momentum and averaging, both set by how well successive updates agree.

Skewed clients pull the global model to and fro while it creeps along the direction that they
share. Momentum speeds up the creep (Kim et al., CVPR 2024), and averaging cancels the pulling
(Polyak and Juditsky, 1992).
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    """What is remembered between rounds."""

    agreement: float = 1.0  # smoothed; a path counts as straight until it is seen to bend
    window: float = 0.0  # how many earlier models the average holds
    streak: float = 0.0  # rounds since the last overshoot
    momentum: float = 0.0
    optimiser_seen: bool = False  # a result has differed from the clients' mean

    @property
    def averaging(self) -> float:
        """The weight of the past in the model that users get."""
        return self.window / (self.window + 1)


@dataclass(frozen=True)
class Acceleration:
    """The constants of `DriftController.auto()`; docs/control.md gives the evidence for them."""

    max_momentum: float = 0.9
    max_window: float = 5.0
    steady: float = 0.4  # an agreement from which the path is too straight to average
    overshoot: float = -0.6
    smoothing: float = 0.6  # of the velocity, as a share of the averaging weight
    noise_window: float = 0.1  # the share of all rounds over which privacy noise is averaged
    crippled: float = 0.6  # as `assess` takes it; momentum makes up for a needless cut of the rate

    def step(
        self, pace: Pace, agreement: float | None, plain: bool | None, noise: float = 0.0
    ) -> Pace:
        """Return the pace after a kept round.

        Parameters
        ----------
        agreement
            The cosine between the round's update and the velocity; None in a first round.
        plain
            Whether the strategy's result was the clients' mean; None if it is known to have no
            server optimiser.
        noise
            The share of the update's square that differential privacy added. Momentum would
            multiply that noise, so it gives way to an average that lengthens with the run.

        Examples
        --------
        >>> pace = Pace()
        >>> for agreement in (None, 0.9, 0.9, 0.9):
        ...     pace = Acceleration().step(pace, agreement, plain=None)
        >>> pace.momentum, pace.averaging
        (0.6, 0.0)
        """
        optimiser_seen = pace.optimiser_seen or plain is False
        if agreement is None:
            return Pace(streak=1, optimiser_seen=optimiser_seen)
        smoothed = (agreement + pace.agreement) / 2
        noisy = min(max(1 - smoothed / self.steady, 0.0), 1.0)
        streak = pace.streak + 1 if agreement > self.overshoot else 0
        # Nesterov's schedule, begun anew after an overshoot (O'Donoghue and Candès, 2015).
        momentum = min(max(streak - 1, 0) / (streak + 1), self.max_momentum)
        window = min(pace.window + 1, self.max_window) * noisy
        return Pace(
            agreement=smoothed,
            window=window + noise * (self.noise_window * pace.streak - window),
            streak=streak,
            momentum=0.0 if optimiser_seen else momentum * (1 - noise),
            optimiser_seen=optimiser_seen,
        )
