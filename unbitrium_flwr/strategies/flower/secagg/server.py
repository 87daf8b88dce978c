"""The server's end: ask the clients for sums, and take those out of the unmasked average."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flwr.common import FitIns, GetPropertiesIns, Parameters
from flwr.server.client_proxy import ClientProxy

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.strategies.flower import fit_inbox
from unbitrium_flwr.strategies.flower.secagg import QUESTION, REQUEST
from unbitrium_flwr.strategies.private.channel import Channel
from unbitrium_flwr.strategies.private.masked import Masked
from unbitrium_flwr.strategies.private.sums import Request
from unbitrium_flwr.strategies.rounds import Rounds

Instructions = list[tuple[ClientProxy, FitIns]]

_MOST_BUCKETS = 2**18  # which leave a squared length right to 0.3%, at one sigma
_ALWAYS_FOLDED = 2**14
_ASKED_AT_ONCE = 64


class SecureRounds:
    """What one wrapper knows of the SecAgg+ workflow that calls it."""

    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self._has_mod: dict[str, bool] = {}
        self._request: Request | None = None

    def prepare(self, server_round: int, workflow: Any, instructions: Instructions) -> Instructions:
        """Return the instructions, with the request for sums if all these clients can answer it."""
        self._request = None
        if workflow is None or not instructions:
            return instructions
        rounds, options = self._rounds, self._rounds.options
        settings = (workflow.quantization_range, workflow.modulus_range, len(instructions))
        exact = options.exact_drift or bool(options.controller and options.controller.allow_dp)
        mean = exact or not rounds.inner.private
        spread = mean and len(instructions) >= options.min_clients
        folds = spread and (rounds.is_coarse or rounds.measured_size <= _ALWAYS_FOLDED)
        self._request = request = Request(
            channel=Channel(workflow.max_weight, workflow.clipping_range, *settings),
            measured=(),
            edges=options.band_edges,
            mean=mean,
            spread=spread,
            bound=rounds.budget.bound,
            buckets=min(rounds.measured_size, _MOST_BUCKETS) if folds else 0,
        )
        if not self._all_have_mod([proxy for proxy, _ in instructions], workflow, server_round):
            return instructions
        for proxy, ins in instructions:
            names = rounds.sent_to(proxy.cid).names
            measured = [place for place, name in enumerate(names) if name in rounds.measured]
            ins.config[REQUEST] = replace(request, measured=measured).to_json()
        return instructions

    def _all_have_mod(self, proxies: Sequence[ClientProxy], workflow: Any, group: int) -> bool:
        """Ask each client once: SecAgg+ fails unless all of them append an array, or none."""
        known = self._has_mod
        if known and not any(known.values()):
            return False
        new = [proxy for proxy in proxies if proxy.cid not in known]
        with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
            answers = pool.map(partial(_has_mod, timeout=workflow.timeout, group=group), new)
            known |= {p.cid: has for p, has in zip(new, answers, strict=True) if has is not None}
        return all(known.get(proxy.cid) for proxy in proxies)

    def unmask(self, results: fit_inbox.Results) -> tuple[fit_inbox.Results, Masked | None]:
        """Return the results with only the model in them, and the rest; None if they are single."""
        request = self._request
        if request is None or not results:
            # A protocol other than Flower's shows by putting one and the same average in all.
            shared = len(results) > 1 and len({id(r.parameters) for _, r in results}) == 1
            return results, Masked() if shared else None
        average, weights = results[0][1].parameters, [result.num_examples for _, result in results]
        tensors, masked = list(average.tensors), Masked(request, weights)
        if tensors and npy.read_header(tensors[-1]).shape == request.shape:
            with np.errstate(all="ignore"):
                masked = replace(masked, sums=request.decode(npy.view(tensors.pop()), weights))
        tensors = self._repaired(tensors, request.channel, masked)
        parameters = Parameters(tensors, average.tensor_type)
        return [(proxy, replace(r, parameters=parameters)) for proxy, r in results], masked

    def _repaired(self, tensors: list[bytes], channel: Channel, masked: Masked) -> list[bytes]:
        """Return the average of the sound models, or NaN where SecAgg+ has disguised one."""
        start, arrays = self._rounds.start, list(map(npy.view, tensors))
        olds = [start.arrays.get(name) for name in fit_inbox.names_for(tensors, start)]
        total = sum(map(channel.ratio, masked.weights))
        if not total:
            return list(start.tensors.values())
        offset = (len(masked.weights) - 1) * channel.clipping_range
        for index, (new, old) in enumerate(zip(arrays, olds, strict=True)):
            if new.ndim == 0 and old is not None and old.ndim == 0:
                arrays[index] = _scalar(float(new), float(old), offset, total)
                tensors[index] = npy.encode(arrays[index])
        terms = masked.sums.terms if masked.sums else {"diverged": 0, "clients": 1}
        # A NaN is quantised to -2^31. One of them leaves the range; two cancel, at its lower end.
        limit = len(masked.weights) * channel.clipping_range / total
        values = [(a.min(), a.max()) for a in arrays if a.size] or [(0, 0)]
        out_of_range = np.abs(values).max() > limit * (1 + 1e-6)
        if (
            out_of_range
            or np.max(values) <= -limit * (1 - 1e-9)
            or terms["diverged"] == terms["clients"]
        ):
            return [npy.encode(np.full(array.shape, np.nan)) for array in arrays]
        # Under differential privacy, a client that is set aside counts as an update of zero.
        dilution = total / masked.sound_ratio if terms["diverged"] else 1.0
        for index, (new, old) in enumerate(zip(arrays, olds, strict=True)):
            if old is not None and old.shape == new.shape:
                if dilution != 1 and not self._rounds.inner.private:
                    new = np.asarray(old + (new - old) * dilution)
                if old.dtype.kind in "biu":
                    new = np.asarray(np.rint(new)).astype(old.dtype)
                tensors[index] = tensors[index] if new is arrays[index] else npy.encode(new)
        return tensors


def _scalar(value: float, old: float, offset: float, total: float) -> np.ndarray:
    """Return the average of an array without dimensions.

    Flower 1.47 takes its offset out and divides by the weights in place, which misses a scalar.
    That leaves it far from its old value, whereas a release that mends this will not.
    """
    return np.array(min(value, (value - offset) / total, key=lambda v: abs(v - old)))


def _has_mod(proxy: ClientProxy, timeout: float | None, group: int) -> bool | None:
    try:
        answer = proxy.get_properties(GetPropertiesIns({QUESTION: True}), timeout, group)
    except Exception:  # Flower raises several kinds, for a client that fails or is silent.
        return None
    return QUESTION in answer.properties
