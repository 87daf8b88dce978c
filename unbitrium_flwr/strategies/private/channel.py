"""Add up numbers of any size through SecAgg+, which only averages arrays, clipped and rounded.

A client splits each number into digits, and scales those so that SecAgg+'s own weighting puts
them right on its grid. Nothing is then rounded or clipped, and each client counts alike.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Channel:
    """The settings of SecAgg+, and how many clients were sampled.

    Examples
    --------
    >>> channel = Channel(1000.0, 8.0, 2**22, 2**32, clients=2)
    >>> sent = [channel.pack(channel.split([x], 1, 60), n) for x, n in ((1e15, 900), (-3, 2))]
    >>> average = np.average(sent, axis=0, weights=[channel.ratio(900), channel.ratio(2)])
    >>> channel.join(channel.unpack(average, [900, 2]), 1, 60).tolist()
    [999999999999997.0]
    """

    max_weight: float
    clipping_range: float
    quantization_range: int
    modulus_range: int
    clients: int

    @property
    def step(self) -> float:
        """The distance between two levels, after weighting."""
        return 2 * self.clipping_range / self.quantization_range

    @property
    def base(self) -> int:
        """The largest power of two that one client can send, and whose sum does not wrap."""
        most = min(self.quantization_range, (self.modulus_range - 1) // self.clients)
        return 2 ** max(most.bit_length() - 1, 1)

    def ratio(self, weight: float) -> float:
        """Return the factor by which SecAgg+ multiplies a client's arrays."""
        return round(weight / self.max_weight * self.quantization_range) / self.quantization_range

    def digits_for(self, bits: int) -> int:
        """Return how many digits hold a number of so many bits."""
        return math.ceil(bits / math.log2(self.base))

    def split(self, values: Sequence[float] | np.ndarray, unit: float, bits: int) -> np.ndarray:
        """Return the digits, each within ±base/2, of whole multiples of a power of two."""
        rest, digits = np.array(values, np.float64) / unit, []
        for place in self._places(bits):
            digits.append(np.clip(np.rint(rest / place), -self.base / 2, self.base / 2))
            rest -= digits[-1] * place
        return np.concatenate(digits)

    def join(self, digits: np.ndarray, unit: float, bits: int) -> np.ndarray:
        """Undo `split`, also on sums of digits."""
        places = self._places(bits)
        return (digits.reshape(len(places), -1) * places[:, None]).sum(axis=0) * unit

    def pack(self, digits: np.ndarray, weight: float) -> np.ndarray:
        """Return what a client of this weight must hand to SecAgg+."""
        levels = digits + self.base / 2
        return (levels * self.step - self.clipping_range) / (self.ratio(weight) or 1.0)

    def unpack(self, average: np.ndarray, weights: Sequence[float]) -> np.ndarray:
        """Return the sums of the digits. Clients of weight 0 add nothing."""
        ratios = list(map(self.ratio, weights))
        levels = (average * math.fsum(ratios) + len(ratios) * self.clipping_range) / self.step
        zero = sum(self.base if ratio else self.quantization_range for ratio in ratios) / 2
        return np.rint(levels - zero)

    def _places(self, bits: int) -> np.ndarray:
        return float(self.base) ** np.arange(self.digits_for(bits))[::-1]
