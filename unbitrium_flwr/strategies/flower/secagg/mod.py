"""The client's end. It names the records in which the fit API travels."""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.metrics.selection import COUNTER, statistics
from unbitrium_flwr.strategies import moves
from unbitrium_flwr.strategies.flower import fit_inbox, records
from unbitrium_flwr.strategies.flower.secagg import QUESTION, REQUEST
from unbitrium_flwr.strategies.private.sums import LARGEST_DRIFT, Request
from unbitrium_flwr.strategies.screening import Model, SentModel

_BEYOND_REPAIR = 1000  # times SecAgg+'s clipping range


def drift_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Let a `LegacyDriftStrategy` measure drift under SecAgg+, from masked sums alone.

    Put it right after `secaggplus_mod`. It does nothing unless such a server asks.

    Examples
    --------
    >>> from flwr.client.mod import secaggplus_mod
    >>> from flwr.clientapp import ClientApp
    >>> app = ClientApp(mods=[secaggplus_mod, drift_mod])
    """
    content, configs = message.content, message.content.config_records
    if QUESTION in configs.get("getpropertiesins.config", {}):
        answer = {"properties": {QUESTION: True}, "status": {"code": 0, "message": ""}}
        answered = {f"getpropertiesres.{key}": ConfigRecord(dict(v)) for key, v in answer.items()}  # type: ignore[call-overload]
        return Message(RecordDict(dict(answered)), reply_to=message)
    if (text := configs.get("fitins.config", ConfigRecord()).get(REQUEST)) is None:
        return call_next(message, context)

    sent = SentModel(records.to_tensors(content.array_records["fitins.parameters"]))
    reply = call_next(message, context)
    # On the wrong side of secaggplus_mod the arrays are gone, and ours would not be masked.
    if reply.has_error() or not (arrays := reply.content.array_records.get("fitres.parameters")):
        return reply
    weight = cast(int, reply.content["fitres.num_examples"]["num_examples"])
    tensors = list(records.to_tensors(arrays).values())
    model = dict(zip(fit_inbox.names_for(tensors, sent), tensors, strict=True))
    model, sums = _with_sums(Request.from_json(cast(str, text)), sent, model, weight)
    arrays = records.to_record(
        {str(i): d for i, d in enumerate([*model.values(), npy.encode(sums)])}
    )
    reply.content["fitres.parameters"] = arrays
    return reply


def _with_sums(
    request: Request, sent: SentModel, model: Model, weight: int
) -> tuple[Model, np.ndarray]:
    """Return the model to send, and the array to append.

    The server could not reject a model that diverged, and it would ruin the sum. The one that was
    sent takes its place.
    """
    arrays, channel = SentModel(model).arrays, request.channel
    measured = [name for name in map(str, request.measured) if name in arrays]
    if not (measured and _is_part_of(sent, arrays, model)):
        return model, request.encode({}, (), weight)
    move = moves.measure_move(moves.layers_between(sent, model, measured), model)
    ratio, kinds = channel.ratio(weight), statistics(sent.arrays)
    excess = {
        name: ratio * float(np.abs(array).max(initial=0)) / channel.clipping_range
        for name, array in arrays.items()
        if kinds.get(name) != COUNTER
    }
    if move.length > LARGEST_DRIFT or any(excess.get(n, 0) > _BEYOND_REPAIR for n in measured):
        terms = {"diverged": 1, "diverged ratio": ratio}
        return {name: sent.tensors[name] for name in model}, request.encode(terms, (), weight)
    terms = request.terms(move.length, move.norm, weight)
    terms["clipped"] = max(excess.values(), default=0) > 1
    updates = (np.subtract(arrays[n], sent.arrays[n], dtype=np.float64) for n in measured)
    return model, request.encode(terms, updates, weight)


def _is_part_of(sent: SentModel, arrays: Mapping[str, np.ndarray], model: Model) -> bool:
    return all(
        name in arrays and name in sent.arrays and arrays[name].shape == sent.arrays[name].shape
        for name in model
    )
