"""Check the names, shapes, types and bytes of replies against the model that was sent."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.strategies.reply import Reply, quoted, usable

# Each array's name, shape and kind of number. Precision may differ between clients.
_Form = frozenset[tuple[str, tuple[int, ...], str]]
_KINDS = {"b": "boolean", "i": "integer", "u": "integer", "f": "float", "c": "complex"}


@dataclass(slots=True)
class Layer:
    """One array that the clients returned, and what they started from."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    base: bytes | None  # None if the model that was sent has no such array
    fortran: bool  # whether every reply holds it in column-major order
    measured: bool = False
    header: bytes = field(init=False)  # of the array in its usual encoding
    nbytes: int = field(init=False)
    size: int = field(init=False)  # in real numbers

    def __post_init__(self) -> None:
        count = math.prod(self.shape)
        self.header = npy.header_for(self.dtype, self.shape, self.fortran)
        self.nbytes = count * self.dtype.itemsize
        self.size = count * (2 if self.dtype.kind == "c" else 1)


class SentModel:
    """The arrays that a round's clients received."""

    def __init__(self, tensors: Mapping[str, bytes]) -> None:
        self.tensors = dict(tensors)
        self.arrays: dict[str, np.ndarray] = {}
        for name, data in tensors.items():
            try:
                self.arrays[name] = npy.view(data)
            except ValueError as error:
                raise ValueError(
                    f"Drift needs a model of numeric NumPy arrays, and {name!r} is none: {error}"
                ) from None
        self.names = tuple(tensors)
        self.form: _Form = frozenset(
            (name, array.shape, _KINDS[array.dtype.kind]) for name, array in self.arrays.items()
        )
        self._lengths = [len(data) for data in tensors.values()]
        self._headers = [tensors[n][: -a.nbytes or None] for n, a in self.arrays.items()]

    def encodes_like(self, tensors: Sequence[bytes]) -> bool:
        """Say whether the arrays have this model's very headers, which spares parsing them."""
        return list(map(len, tensors)) == self._lengths and all(
            map(bytes.startswith, tensors, self._headers)
        )


def agree_on_layers(sent: SentModel, replies: Sequence[Reply]) -> list[Layer]:
    """Reject the replies that do not fit, and put the others' arrays in one order.

    Clients may return a part of the model, if it is the same part: the most common one wins.
    An array that the model lacks, or holds as another kind of number (a counter that a stock
    strategy turned into a float), is taken only from a majority.
    """
    groups: defaultdict[_Form, list[Reply]] = defaultdict(list)
    for reply in usable(replies):
        try:
            groups[_form_of(reply, sent)].append(reply)
        except ValueError as error:
            reply.reject(str(error))
    majority = max(2, len(replies) // 2 + 1)
    credible = [
        form
        for form, group in groups.items()
        if form <= sent.form or not sent.form or len(group) >= majority
    ]
    agreed = max(credible, key=lambda f: (len(groups[f]), len(f), sorted(f)), default=sent.form)
    accepted = groups.pop(agreed, [])
    for form, group in groups.items():
        for reply in group:
            reply.reject(_how_it_differs(form, agreed, sent))
    return _align(sent, agreed, accepted) if accepted else []


def _form_of(reply: Reply, sent: SentModel) -> _Form:
    if not reply.tensors:
        raise ValueError("it holds no arrays")
    if reply.names == sent.names and sent.encodes_like(reply.tensors):
        return sent.form
    if sent.names and sent.arrays.keys().isdisjoint(reply.names):
        raise ValueError(f"it has none of the model's arrays, such as {sent.names[0]!r}")
    form = []
    for name, data in zip(reply.names, reply.tensors, strict=True):
        try:
            header = npy.read_header(data)
        except ValueError as error:
            raise ValueError(f"{quoted(name)} is damaged: {error}") from None
        if (base := sent.arrays.get(name)) is not None:
            if header.shape != base.shape:
                raise ValueError(f"{name!r} has shape {header.shape}, not {base.shape}")
            if header.dtype != base.dtype and _overflows(data, base.dtype):
                raise ValueError(f"{name!r} has values that do not fit {base.dtype}")
        form.append((name, header.shape, _KINDS[header.dtype.kind]))
    return frozenset(form)


def _overflows(data: bytes, dtype: np.dtype) -> bool:
    values = npy.view(data)
    if dtype.kind not in "iu" or values.dtype.kind not in "iu" or not values.size:
        return False
    return int(values.min()) < np.iinfo(dtype).min or int(values.max()) > np.iinfo(dtype).max


def _how_it_differs(form: _Form, agreed: _Form, sent: SentModel) -> str:
    expected = {name: (shape, kind) for name, shape, kind in agreed}
    for name, shape, kind in sorted(form - agreed):
        if name in expected:
            wanted_shape, wanted_kind = expected[name]
            return f"{quoted(name)} is {kind} {shape}, not {wanted_kind} {wanted_shape}"
        where = "the other replies" if name in sent.arrays else "the model"
        return f"{quoted(name)} is not in {where}"
    return f"{quoted(min(agreed - form)[0])} is missing"


def _align(sent: SentModel, form: _Form, replies: Sequence[Reply]) -> list[Layer]:
    shapes = {name: shape for name, shape, _ in form}
    known = {name for name, _, _ in form & sent.form}
    names = tuple(name for name in sent.names if name in shapes)
    if len(names) < len(shapes):
        names += tuple(n for n in min(tuple(r.names) for r in replies) if n not in sent.arrays)
    for reply in replies:
        if reply.names != names:
            by_name = dict(zip(reply.names, reply.tensors, strict=True))
            reply.tensors = [by_name[name] for name in names]
        reply.names = names
    layers = []
    for index, name in enumerate(names):
        base = sent.tensors[name] if name in known else None
        dtype = sent.arrays[name].dtype if base else common_dtype(replies, index)
        fortran = all(npy.read_header(reply.tensors[index]).fortran for reply in replies)
        layers.append(Layer(name, dtype.newbyteorder("="), shapes[name], base, fortran))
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
    first_like: dict[bytes, int] = {}
    for index, layer in enumerate(layers):
        if layer.base is None or layer.name not in names:
            continue
        first = first_like.setdefault(layer.header + layer.base[-64:], index)
        layer.measured = not (
            first != index
            and len(layer.shape) > 1
            and layer.size > 1
            and layer.base == layers[first].base
            and all(reply.tensors[index] == reply.tensors[first] for reply in replies)
            and any(reply.tensors[index] != layer.base for reply in replies)
            and (values := npy.view(layer.base)).min() != values.max()
        )
