"""Check the names, shapes, types and bytes of each reply against what its client was sent."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.metrics.comparison import Layer
from unbitrium_flwr.strategies.screening.reply import KINDS, Form, Reply, SentModel, quoted, usable


def read_forms(replies: Sequence[Reply], strict: bool) -> dict[Reply, Form]:
    """Reject the damaged replies, and return the others' forms.

    Unless `strict`, arrays may be in an encoding of the user's own, and are then left out.
    """
    forms, damaged = {}, {}
    for reply in usable(replies):
        try:
            forms[reply] = _form_of(reply, strict)
        except ValueError as error:
            damaged[reply] = str(error)
    if not (strict or forms):  # what no client encodes as NumPy does is meant that way
        return dict.fromkeys(damaged, frozenset())
    for reply, fault in damaged.items():
        reply.reject(fault)
    return forms


def _form_of(reply: Reply, strict: bool) -> Form:
    sent = reply.sent
    if strict and not reply.tensors:
        raise ValueError("it holds no arrays")
    if reply.names == sent.names and sent.encodes_like(reply.tensors):
        return sent.form
    form = []
    for name, data in zip(reply.names, reply.tensors, strict=True):
        try:
            header = npy.read_header(data)
        except ValueError as error:
            if strict or (reply.labelled_numpy and not isinstance(error, npy.NotNumbers)):
                raise ValueError(f"{quoted(name)} is damaged: {error}") from None
            continue
        if strict and name in sent.arrays and _overflows(data, sent.arrays[name].dtype):
            raise ValueError(f"{name!r} has values that do not fit {sent.arrays[name].dtype}")
        form.append((name, header.shape, KINDS[header.dtype.kind]))
    return frozenset(form)


def _overflows(data: bytes, dtype: np.dtype) -> bool:
    values = npy.view(data)
    if dtype.kind not in "iu" or values.dtype.kind not in "iu" or not values.size:
        return False
    return int(values.min()) < np.iinfo(dtype).min or int(values.max()) > np.iinfo(dtype).max


def keep_one_form(forms: dict[Reply, Form]) -> None:
    """Reject all but one form of replies, since only like arrays can be averaged.

    Replies that match their message win however few they are. Failing those, most must agree.
    """
    groups: defaultdict[Form, list[Reply]] = defaultdict(list)
    matching = [reply for reply, form in forms.items() if form == reply.sent.form]
    for reply in matching or forms:
        groups[forms[reply]].append(reply)
    agreed = max(groups, key=lambda f: (len(groups[f]), len(f), sorted(f)), default=frozenset())
    kept = set(groups[agreed] if matching or 2 * len(groups[agreed]) > len(forms) else ())
    for reply, form in forms.items():
        if reply not in kept:
            reply.reject(_difference(form, agreed if kept and form != agreed else reply.sent.form))


def _difference(form: Form, wanted: Form) -> str:
    expected = {name: f"{kind} of shape {shape}" for name, shape, kind in wanted}
    for name, shape, kind in sorted(form - wanted):
        if name in expected:
            return f"{quoted(name)} is {kind} of shape {shape}, not {expected[name]}"
        return f"{quoted(name)} is not in the model"
    return f"{quoted(min(wanted - form)[0])} is missing"


def align(reply: Reply, form: Form) -> None:
    """Put a reply's numeric arrays in the order of its message, with new ones last."""
    sent = reply.sent
    if form is sent.form:
        reply.names = sent.names
        return
    by_name, wanted = dict(zip(reply.names, reply.tensors, strict=True)), {n for n, _, _ in form}
    reply.names = tuple(name for name in sent.tensors | by_name if name in wanted)
    reply.tensors = [by_name[name] for name in reply.names]


def layers_of(sent: SentModel, form: Form, replies: Sequence[Reply], strict: bool) -> list[Layer]:
    """Describe the arrays of aligned replies of one form, in the model's types if `strict`."""
    names = min(tuple(reply.names) for reply in replies)
    for reply in replies:
        if reply.names != names:  # new arrays, in another order
            by_name = dict(zip(reply.names, reply.tensors, strict=True))
            reply.names, reply.tensors = names, [by_name[name] for name in names]
    known, layers = {name for name, _, _ in form & sent.form}, []
    for index, name in enumerate(names):
        first = npy.read_header(replies[0].tensors[index])
        base = sent.tensors[name] if name in known else None
        dtype = sent.arrays[name].dtype if base and strict else common_dtype(replies, index)
        # The mean of whole numbers is no whole number, unless they count something.
        if not base and dtype.kind in "biu" and first.nbytes > first.dtype.itemsize:
            dtype = np.dtype(np.float64)
        fortran = first.fortran and all(npy.read_header(r.tensors[index]).fortran for r in replies)
        layers.append(Layer(name, dtype.newbyteorder("="), first.shape, base, fortran))
    return layers


def common_dtype(replies: Sequence[Reply], index: int) -> np.dtype:
    """Return the type that holds every reply's values of one array."""
    return np.result_type(*{npy.read_header(reply.tensors[index]).dtype for reply in replies})


def mark_measured(layers: Sequence[Layer], names: Collection[str], replies: list[Reply]) -> None:
    """Mark the layers that count towards drift, tied weights once.

    Two matrices are tied if they are equal in the model and in every reply, although they are
    not constant and were trained. Vectors prove nothing: the biases of two branches that are
    summed start equal and get equal gradients.
    """
    first_like: dict[tuple[object, bytes], int] = {}
    for index, layer in enumerate(layers):
        if layer.base is None or layer.name not in names:
            continue
        first = first_like.setdefault((layer.shape, layer.base[-64:]), index)
        layer.measured = not (
            first != index
            and len(layer.shape) > 1
            and layer.size > 1
            and layer.base == layers[first].base
            and all(reply.tensors[index] == reply.tensors[first] for reply in replies)
            and any(reply.tensors[index] != layer.base for reply in replies)
            and (values := npy.view(layer.base)).min() != values.max()
        )
