"""Around a differential-privacy wrapper: noised drift, and what all releases have cost."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from unbitrium_flwr._extras import needs_extra
from unbitrium_flwr.metrics import DriftSummary, Severity
from unbitrium_flwr.metrics.selection import COUNTER, statistics
from unbitrium_flwr.strategies import moves
from unbitrium_flwr.strategies.flower import privacy
from unbitrium_flwr.strategies.flower.classes import Inner
from unbitrium_flwr.strategies.options import Options
from unbitrium_flwr.strategies.private.masked import NO_MOD, Masked
from unbitrium_flwr.strategies.private.sums import bounded_terms
from unbitrium_flwr.strategies.reporting import Reporter, logger
from unbitrium_flwr.strategies.screening import Reply
from unbitrium_flwr.strategies.steering import Round

_DELTA = 1e-5
_EVERYTHING = 1e300  # JSON has no infinity
_NOT_AVERAGED = (
    "The DP wrapper's noise covers a plain average, but the strategy inside it optimises or "
    "selects, so no guarantee holds. Use FedAvg or FedProx there; DriftController.auto() adds "
    "momentum after the noise."
)


class Budget:
    """Books each round that made a model. Nothing that undoes a round gives any of it back.

    Attributes
    ----------
    spent : float
        The sum of 1 / multiplier² over all Gaussian releases, which together are one Gaussian
        release. Flower's accountant, where there is one, has the same entries.
    """

    def __init__(self, inner: Inner, options: Options, reporter: Reporter) -> None:
        self._inner, self._options, self._reporter = inner, options, reporter
        self.spent = 0.0
        self._counts = options.drift_noise is not None or options.delta is not None
        if self._counts and not inner.private:
            raise ValueError("drift_noise= and delta= need a differential-privacy wrapper inside")
        if options.delta is not None and inner.accounted:
            raise ValueError("delta= has no effect: the accountant's target_delta applies")
        if inner.private and not privacy.averages(inner):
            if self._counts:
                raise ValueError(_NOT_AVERAGED)
            reporter.warn("guarantee", _NOT_AVERAGED)
        if self._counts and not inner.accounted:
            _epsilon(0.0, _DELTA)  # A missing extra shows before any client trains.

    @property
    def bound(self) -> float | None:
        """The value to which each client's drift is clipped, if drift is released."""
        if self._options.drift_noise is None:
            return None
        return self._options.drift_clip or privacy.clipping_norm(self._inner)

    def book(self, server_round: int, this: Round, masked: Masked | None) -> dict[str, float]:
        """Book the round's model. Return its noised drift and the privacy spent, if asked for."""
        inner = self._inner
        self._spend(privacy.noise_multiplier(inner))
        if (factor := privacy.extra_noise(inner, this.replies)) > 1.001:
            self._reporter.warn(
                "weights",
                f"The DP noise is raised, by a factor of {factor:.3g} in round {server_round}, to "
                "cover the client of the most examples: Flower's assumes equal weights. Have all "
                "clients report the same number of examples to avoid that.",
            )
        told = self._release(server_round, this, masked) if self.bound else {}
        if privacy.is_adaptive(inner):
            privacy.adapt_clipping_norm(inner, this.replies, _whole_update)
        if inner.accounted:
            epsilon, delta = privacy.spent(inner)
        elif self._counts:
            delta = self._options.delta or _DELTA
            epsilon = _epsilon(self.spent, delta)
        else:
            return told
        logger.info(
            "Round %s: privacy spent: epsilon %.4g at delta %g", server_round, epsilon, delta
        )
        return told | {"privacy-epsilon": epsilon, "privacy-delta": delta}

    def _spend(self, multiplier: float) -> None:
        self.spent = min(self.spent + 1 / max(multiplier**2, 1 / _EVERYTHING), _EVERYTHING)

    def _release(self, server_round: int, this: Round, masked: Masked | None) -> dict[str, float]:
        bound, multiplier, exact = self.bound, self._options.drift_noise, this.screened.summary
        if not (bound and multiplier and exact):
            return {}
        names = list(bounded_terms(0, bound))
        if masked is None:
            each = [bounded_terms(_length(r, this.measured), bound) for r in this.screened.replies]
            sums: Mapping[str, float] = {n: math.fsum(one[n] for one in each) for n in names}
        elif masked.sums:
            sums = masked.sums.terms
        else:
            self._reporter.warn("no drift", NO_MOD)
            return {}
        if not privacy.book(self._inner, multiplier):
            self._reporter.warn("budget", "Drift is not released: that would exceed max_epsilon.")
            return {}
        self._spend(multiplier)
        # A rejected reply counts as a drift of zero, as it does in the model.
        count, noise = len(this.replies), multiplier * math.sqrt(len(names))
        noised = np.random.default_rng().normal([sums[name] for name in names], noise) / count
        mean, square, clipped = np.clip(noised, 0, 1).tolist()
        std, norm = math.sqrt(max(square - mean * mean, 0)), exact.global_norm
        severity = Severity.of(bound * mean / norm, self._options.band_edges) if norm else None
        summary = DriftSummary(count, bound * mean, math.nan, bound * std, norm, severity, None, {})
        told = self._reporter.noised(server_round, summary)
        return told | {"drift-noise": bound * noise / count, "drift-clipped-share": clipped}


def _length(reply: Reply, names: Collection[str]) -> float:
    model = dict(zip(reply.names, reply.tensors, strict=True))
    return moves.measure_move(moves.layers_between(reply.sent, model, names), model).length


def _whole_update(reply: Reply) -> float:
    """Return the length by which server-side clipping goes."""
    kinds = statistics(reply.sent.arrays)
    return _length(reply, {name for name in reply.names if kinds.get(name) != COUNTER})


def _epsilon(spent: float, delta: float) -> float:
    with needs_extra("Counting the privacy that is spent", "dp"):
        import dp_accounting
    if not 0 < spent < _EVERYTHING:
        return spent and math.inf
    accountant = dp_accounting.rdp.RdpAccountant()
    accountant.compose(dp_accounting.GaussianDpEvent(spent**-0.5))
    return float(accountant.get_epsilon(delta))
