"""What the server asks of `drift_mod`, each client's part in it, and the sums that come back."""

import json
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from unbitrium_flwr.metrics import Severity
from unbitrium_flwr.strategies.private.channel import Channel

LARGEST_DRIFT = 2.0**60
BANDS = tuple(severity.name.lower() for severity in Severity)
FINER = 2**12  # than SecAgg+'s own steps, for the update
_COUNT, _REAL = (1.0, 2), (2.0**-128, 264)  # the unit, and the bits
_UPDATE_BITS = 44
# Exact sums of a few terms and of their squares could be solved for the terms.
BLUR = 2.0**-34


def bounded_terms(drift: float, bound: float) -> dict[str, float]:
    """Return a client's part in the noised statistics: three numbers from 0 to 1."""
    share = min(drift / bound, 1.0)
    return {"bounded": share, "bounded square": share * share, "at bound": drift >= 0.9999 * bound}


@dataclass(frozen=True)
class Sums:
    """Sums over the clients. `update` holds the buckets of their weighted updates."""

    terms: Mapping[str, float]
    update: np.ndarray = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Request:
    """The sums that the server may report or act on, and no others.

    Attributes
    ----------
    measured : sequence of int
        The positions of the arrays that count towards drift.
    mean, spread : bool
        Whether to send what gives the mean, and what gives all other statistics.
    bound : float or None
        To which drift is clipped, for the noised statistics.
    buckets : int
        Into how many numbers to fold the update, if the aggregate is too coarse for its length.
    """

    channel: Channel
    measured: Sequence[int]
    edges: Sequence[float]
    mean: bool
    spread: bool
    bound: float | None
    buckets: int

    def to_json(self) -> str:
        """Return the request as it travels in a client's config."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Request:
        """Undo `to_json`."""
        values = json.loads(text)
        return cls(**{**values, "channel": Channel(**values["channel"])})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that is appended, which no model has."""
        return 1, 1, 1, 1, 1, sum(self._lengths())

    def terms(self, drift: float, norm: float, weight: float) -> dict[str, float]:
        """Return the terms of a client that could measure its drift."""
        terms = {"measured": 1.0, "drift": drift, "square": drift * drift}
        terms["weighted square"] = self.channel.ratio(weight) * drift * drift
        if norm:
            terms[BANDS[Severity.of(drift / norm, self.edges)]] = 1
        return terms | (bounded_terms(drift, self.bound) if self.bound else {})

    def encode(
        self, terms: Mapping[str, float], updates: Iterable[np.ndarray], weight: float
    ) -> np.ndarray:
        """Return the array that a client appends. Terms that were not asked for are left out."""
        channel, (counts, reals) = self.channel, self._names()
        blur = random.SystemRandom()
        blurred = [terms.get(name, 0) * (1 + blur.uniform(-BLUR, BLUR)) for name in reals]
        folded = _folded(updates, self.buckets) * channel.ratio(weight)
        digits = [
            channel.split([{"clients": 1, **terms}.get(name, 0) for name in counts], *_COUNT),
            channel.split(blurred, *_REAL),
            channel.split(folded / channel.step, 1 / FINER, _UPDATE_BITS),
        ]
        return channel.pack(np.concatenate(digits), weight).reshape(self.shape)

    def decode(self, average: np.ndarray, weights: Sequence[float]) -> Sums | None:
        """Return the sums, or None if they are not those of just these clients."""
        channel, (counts, reals) = self.channel, self._names()
        digits = np.split(channel.unpack(average.ravel(), weights), np.cumsum(self._lengths()))
        values = [*channel.join(digits[0], *_COUNT), *channel.join(digits[1], *_REAL)]
        terms = dict(zip([*counts, *reals], map(float, values), strict=True))
        weighted = sum(channel.ratio(weight) > 0 for weight in weights)
        # Among an odd number of levels, the zeros of a client without weight are rounded at random.
        if terms["clients"] != weighted or (
            weighted < len(weights) and channel.quantization_range % 2
        ):
            return None
        return Sums(terms, channel.join(digits[2], 1 / FINER, _UPDATE_BITS) * channel.step)

    def _names(self) -> tuple[list[str], list[str]]:
        counts, reals = ["clients", "measured", "diverged", "clipped"], ["diverged ratio"]
        if self.mean:
            reals += ["drift"]
        if self.spread:
            counts, reals = [*counts, *BANDS], [*reals, "square", "weighted square"]
        return counts, [*reals, *(bounded_terms(0, self.bound) if self.bound else ())]

    def _lengths(self) -> list[int]:
        (counts, reals), digits = self._names(), self.channel.digits_for
        sizes = (len(counts), _COUNT[1]), (len(reals), _REAL[1]), (self.buckets, _UPDATE_BITS)
        return [size * digits(bits) for size, bits in sizes]


def _folded(updates: Iterable[np.ndarray], buckets: int) -> np.ndarray:
    """Fold arrays into a vector of about their length, in the same way on every client.

    Each run of `buckets` values is shuffled and given random signs, so up to that many keep their
    length exactly. Beyond, this is CountSketch (Charikar et al., 2002).
    """
    total, filled = np.zeros(buckets), buckets
    stream = np.random.RandomState(0)  # Its numbers are the same in every release of NumPy.
    for update in updates if buckets else ():
        rest = update.ravel()
        while rest.size:
            if filled == buckets:
                places, signs = stream.permutation(buckets), stream.randint(2, size=buckets) * 2 - 1
                filled = 0
            part, rest = rest[: buckets - filled], rest[buckets - filled :]
            span = slice(filled, filled + part.size)
            total[places[span]] += signs[span] * part
            filled += part.size
    return total
