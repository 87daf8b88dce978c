"""Save and restore what a strategy of either API has gathered over its rounds."""

import io
import json
import logging
import random
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.common import Parameters

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.strategies.flower import sampling
from unbitrium_flwr.strategies.flower.outside_state import OutsideState
from unbitrium_flwr.strategies.flower.records import to_record

STRUCTURE, ARRAYS = "strategy-state", "strategy-arrays"
_VERSION = 1

_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {
    kind.__name__: kind
    for kind in (dict, OrderedDict, Counter, ArrayRecord, ConfigRecord, MetricRecord, RecordDict)
}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_STATELESS = (
    *(partial, type, ModuleType, Enum, PurePath, range, np.dtype, logging.Logger, io.IOBase),
    *(type(threading.Lock()), type(threading.RLock())),
)
# Flower's own: what only reports, and the booking of a round that a resumed run starts anew.
_IGNORED = {"evaluate_fn", "_pending_events"} | {
    "train_metrics_aggr_fn",
    "fit_metrics_aggregation_fn",
    "evaluate_metrics_aggr_fn",
    "evaluate_metrics_aggregation_fn",
}
_CONTAINERS = (list, tuple, deque, dict)
_MISSING = object()


class UnsavableStateError(ValueError):
    """A strategy holds something that could not be brought back as it is."""


@dataclass(frozen=True)
class _Built:
    """An object that every new process builds, where it lay at first, and its first attributes."""

    value: Any
    path: str
    attributes: dict[str, Any]


class StrategyState:
    """The state of a strategy, of those that it wraps, and of its privacy accountant.

    Create it before the first round. A number, text or function that is still what it was
    then counts as a setting: it is not stored, so a restart may change it. An object with
    `state_dict` and `load_state_dict`, the strategy included, is stored through those.

    Examples
    --------
    >>> from flwr.serverapp.strategy import FedAvgM
    >>> old, new = FedAvgM(), FedAvgM()
    >>> state, old.momentum_vector = StrategyState(old), [np.ones(2)]
    >>> StrategyState(new).load(state.save())
    >>> new.momentum_vector
    [array([1., 1.])]
    """

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._built: dict[int, _Built] = {}
        self._modules: set[str] = set()
        self._outside = OutsideState()
        self._note(strategy, "strategy")

    def save(self) -> RecordDict:
        """Return a copy of the state, as a ConfigRecord and an ArrayRecord.

        Raises
        ------
        UnsavableStateError
            With the name of what cannot be stored.
        """
        if (name := self._outside.changed()) is not None:
            raise UnsavableStateError(f"it keeps state outside itself, in {name!r}")
        writer = _Writer(self._built, self._classes())
        tree = writer.write(self._strategy, type(self._strategy).__name__)
        text = json.dumps({"version": _VERSION, "tree": tree})
        return RecordDict({STRUCTURE: ConfigRecord({"json": text}), ARRAYS: to_record(writer.data)})

    def load(self, records: RecordDict) -> None:
        """Bring the new strategy to the saved state. After a ValueError, build another."""
        built = {entry.path: entry.value for entry in self._built.values()}
        try:
            stored = json.loads(cast(str, records[STRUCTURE]["json"]))
            if stored["version"] > _VERSION:
                raise ValueError(f"it has version {stored['version']}; upgrade to read it")
            _Reader(cast(ArrayRecord, records[ARRAYS]), built, self._classes()).read(stored["tree"])
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            name = type(self._strategy).__name__
            raise ValueError(f"the stored state does not fit this {name}: {error}") from error

    def _note(self, value: Any, path: str) -> None:
        if type(value) in _PLAIN or id(value) in self._built:
            return
        is_open = not (_is_stateless(value) or _saves_itself(value)) and _is_open(type(value))
        self._built[id(value)] = _Built(value, path, dict(vars(value)) if is_open else {})
        if _is_stateless(value):
            self._outside.watch(value)
        elif isinstance(value, _CONTAINERS):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._note(item, f"{path}[{key!r}]")
        elif is_open:
            self._outside.watch(type(value))
            self._modules |= {base.__module__ for base in type(value).__mro__}
            for name, attribute in _attributes(value):
                self._note(attribute, f"{path}.{name}")

    def _classes(self) -> dict[str, type]:
        """Return the plain classes beside the strategy's: a stored name can make no other."""
        return {
            f"{module}:{name}": kind
            for module in self._modules & sys.modules.keys() - {"builtins", "abc"}
            for name, kind in vars(sys.modules[module]).items()
            if isinstance(kind, type) and kind.__module__ == module and _is_open(kind)
        }


def _is_stateless(value: Any) -> bool:
    module = type(value).__module__
    is_code = callable(value) and module in ("builtins", "numpy")
    is_torch_constant = module == "torch" and type(value).__name__ in ("device", "dtype")
    # The sampler knows only node ids, which a new process has to ask for again.
    is_sampler = module == sampling.__name__
    return is_code or is_torch_constant or is_sampler or isinstance(value, _STATELESS)


def _saves_itself(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _is_open(kind: type) -> bool:
    """Say whether all of such an object lies in its `__dict__`."""
    immutable = 1 << 8  # Classes written in C have this flag.
    return kind is SimpleNamespace or (
        bool(kind.__dictoffset__)
        and not any(b.__flags__ & immutable or vars(b).get("__slots__") for b in kind.__mro__[:-1])
    )


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    return ((name, held) for name, held in vars(value).items() if name not in _IGNORED)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class _Writer:
    """Turns values into [kind, content], or [kind, content, number, first place]."""

    def __init__(self, built: dict[int, _Built], classes: dict[str, type]) -> None:
        self.data: dict[str, bytes] = {}
        self._built = built
        self._class_names = {kind: name for name, kind in classes.items()}
        self._seen: dict[int, tuple[int, Any]] = {}
        self._viewed: dict[int, list[np.ndarray]] = defaultdict(list)

    def write(self, value: Any, path: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.generic):
            return ["scalar", self._numbers(np.asarray(value), path)]
        if type(value) in (tuple, frozenset):
            return [type(value).__name__, [self.write(item, path) for item in value]]
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        number = len(self._seen)
        self._seen[id(value)] = number, value
        built = self._built.get(id(value))
        return [*self._describe(value, path), number, built and built.path]

    def _describe(self, value: Any, path: str) -> tuple[str, Any]:
        kind = type(value)
        if kind is np.ndarray:
            self._refuse_overlap(value, path)
            return "ndarray", self._numbers(value, path)
        if _is_tensor(value):
            if str(value.dtype) == "torch.bfloat16" or value.is_sparse:
                raise UnsavableStateError(f"{path} is a tensor that NumPy cannot hold")
            data = self._numbers(value.numpy(force=True), path)
            return "tensor", [data, str(value.device), value.requires_grad]
        if kind is bytes:
            return "bytes", self._numbers(np.frombuffer(value, np.uint8), path)
        if kind is Array:
            return "Array", self.write((value.dtype, value.shape, value.stype, value.data), path)
        if kind is Parameters:
            return "Parameters", self.write((value.tensors, value.tensor_type), path)
        if kind is np.random.Generator:
            return "Generator", self.write(value.bit_generator.state, path)
        if kind is np.random.RandomState:
            return "RandomState", self.write(value.get_state(), path)
        if kind is random.Random:
            return "Random", self.write(value.getstate(), path)
        if kind in _SEQUENCES.values():
            return kind.__name__, [self.write(item, path) for item in value]
        if kind is deque:
            return "deque", self.write((list(value), value.maxlen), path)
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return "defaultdict", [value.default_factory.__name__, self._items(value, path)]
        if kind in _MAPPINGS.values():
            return kind.__name__, self._items(value, path)
        if (built := self._built.get(id(value))) is not None:
            if _is_stateless(value):
                return "stateless", [kind.__name__]
            if _saves_itself(value):
                return "state_dict", [kind.__name__, self.write(value.state_dict(), path)]
            if _is_open(kind):
                gone = sorted(built.attributes.keys() - vars(value).keys())
                return "object", [kind.__name__, self._changes(value, built.attributes, path), gone]
        elif kind in self._class_names and not _is_stateless(value):
            return "new", [self._class_names[kind], self._changes(value, {}, path), []]
        raise UnsavableStateError(f"{path} holds a {kind.__name__}")

    def _changes(self, value: Any, first: dict[str, Any], path: str) -> dict[str, Any]:
        return {
            name: self.write(held, f"{path}.{name}")
            for name, held in _attributes(value)
            if not _is_setting(held, first.get(name, _MISSING))
        }

    def _items(self, mapping: Any, path: str) -> list[Any]:
        return [[self.write(key, path), self.write(item, path)] for key, item in mapping.items()]

    def _numbers(self, array: np.ndarray, path: str) -> str:
        if array.dtype.kind not in "biuf":
            raise UnsavableStateError(f"{path} holds an array of {array.dtype}")
        self.data[name := str(len(self.data))] = npy.encode(array)
        return name

    def _refuse_overlap(self, array: np.ndarray, path: str) -> None:
        if array.flags.writeable:
            others = self._viewed[id(array if array.base is None else array.base)]
            if any(np.shares_memory(array, other) for other in others):
                raise UnsavableStateError(f"{path} shares its memory with another array")
            others.append(array)


def _is_setting(value: Any, first: Any) -> bool:
    if type(value) in _PLAIN:
        return type(value) is type(first) and value == first
    return value is first and _is_stateless(value)


class _Reader:
    """Undoes `_Writer`. What was built is changed in place, since others may hold it too."""

    def __init__(
        self, arrays: ArrayRecord, built: dict[str, Any], classes: dict[str, type]
    ) -> None:
        self._arrays, self._built, self._classes = arrays, built, classes
        self._seen: dict[int, Any] = {}

    def read(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        padded: list[Any] = [*node, None, None]
        kind, content, number, place = padded[:4]
        if kind == "same":
            return self._seen[content]
        built = self._built.get(place)
        if kind in ("new", "object", "state_dict", "stateless"):
            if kind == "new":
                built = object.__new__(self._classes[content[0]])
            elif content[0] != type(built).__name__:
                raise ValueError(f"{place} was a {content[0]}, and is a {type(built).__name__}")
            self._seen[number] = built
            self._update(built, kind, content)
            return built
        self._seen[number] = value = _put_into(built, self._build(kind, content))
        return value

    def _update(self, target: Any, kind: str, content: list[Any]) -> None:
        if kind == "state_dict":
            target.load_state_dict(self.read(content[1]))
        elif kind != "stateless":
            vars(target).update({name: self.read(node) for name, node in content[1].items()})
            for name in content[2]:
                vars(target).pop(name, None)

    def _build(self, kind: str, content: Any) -> Any:
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self.read, content))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](self._items(content))
        if kind == "defaultdict":
            return defaultdict(_FACTORIES[content[0]], self._items(content[1]))
        if kind == "tensor":
            tensor = sys.modules["torch"].from_numpy(self._numbers(content[0]))
            return tensor.to(content[1]).requires_grad_(content[2])
        if kind == "ndarray":
            return self._numbers(content)
        if kind == "scalar":
            return self._numbers(content)[()]
        if kind == "bytes":
            return self._numbers(content).tobytes()
        parts = self.read(content)
        if kind in ("Generator", "RandomState", "Random"):
            return _generator(kind, parts)
        builders: dict[str, Any] = {"Array": Array, "Parameters": Parameters, "deque": deque}
        return builders[kind](*parts)

    def _items(self, content: list[Any]) -> dict[Any, Any]:
        return {self.read(key): self.read(item) for key, item in content}

    def _numbers(self, name: str) -> np.ndarray:
        return npy.view(self._arrays[name].data).copy()


def _put_into(built: Any, value: Any) -> Any:
    if _is_tensor(built) and _is_tensor(value):
        built.data = value.data
    elif type(built) is type(value) and isinstance(value, list | dict | set):
        built.clear()
        (built.extend if isinstance(value, list) else built.update)(value)
    else:
        return value
    return built


def _generator(kind: str, state: Any) -> Any:
    if kind == "Random":
        (plain := random.Random()).setstate(state)
        return plain
    if kind == "RandomState":
        (legacy := np.random.RandomState()).set_state(state)
        return legacy
    kinds = {bits.__name__: bits for bits in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)
