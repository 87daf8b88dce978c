"""Notice state that a strategy keeps in globals, closures or its class, where none is saved."""

import random
import sys
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_KNOWN_PACKAGES = {"flwr", "unbitrium_flwr", "numpy", "torch", "builtins", "abc", "typing"}
_DEEPEST = 4


class OutsideState:
    """Watches the variables that the user's own classes and functions can reach."""

    def __init__(self) -> None:
        self._variables: list[tuple[str, Callable[[], Any], Any]] = []
        self._watched: dict[int, Any] = {}

    def changed(self) -> str | None:
        """Return the name of a variable that is no longer what it was."""
        return next((name for name, read, old in self._variables if _digest(read()) != old), None)

    def watch(self, code: Any) -> None:
        """Watch a class or a function, and the user's other ones that it uses."""
        if id(code) in self._watched:
            return
        self._watched[id(code)] = code
        if isinstance(code, partial):
            self._add("the arguments of a partial", lambda: (code.args, code.keywords))
            self.watch(code.func)
        elif isinstance(code, MethodType | staticmethod | classmethod):
            self.watch(code.__func__)
        elif isinstance(code, type) and _is_users(code):
            self._add(code.__name__, lambda: {k: v for k, v in vars(code).items() if k[:2] != "__"})
            # Annotations are computed by a function that holds the class's whole namespace.
            members = [held for name, held in vars(code).items() if name[:10] != "__annotate"]
            for member in (*code.__bases__, *members):
                self.watch(member)
        elif isinstance(code, FunctionType) and _is_users(code):
            self._watch_function(code)

    def _watch_function(self, function: FunctionType) -> None:
        names = _names(function.__code__)
        readers: dict[str, Callable[[], Any]] = {
            name: partial(function.__globals__.get, name) for name in names
        }
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        readers |= {name: partial(_content, cell) for name, cell in cells}
        readers[f"the defaults of {function.__name__}"] = lambda: function.__defaults__
        waiting, modules = list(readers.items()), set()
        while waiting:
            name, read = waiting.pop()
            self._add(name, read)
            if not isinstance(value := read(), ModuleType):
                module = getattr(value, "__module__", None)
                if module == function.__module__ or _is_own(sys.modules.get(str(module))):
                    self.watch(value)
            elif _is_own(value) and value not in modules:
                modules.add(value)
                waiting += [(f"{name}.{key}", partial(vars(value).get, key)) for key in names]

    def _add(self, name: str, read: Callable[[], Any]) -> None:
        self._variables.append((name, read, _digest(read())))


def _is_users(code: Any) -> bool:
    return (code.__module__ or "").partition(".")[0] not in _KNOWN_PACKAGES


def _is_own(module: ModuleType | None) -> bool:
    """Say whether a module is the user's own file, not an installed library's."""
    file, top = getattr(module, "__file__", None), getattr(module, "__name__", "").partition(".")[0]
    is_library = top in _KNOWN_PACKAGES or top in sys.stdlib_module_names
    return bool(file) and not is_library and "-packages" not in str(file)


def _names(code: CodeType) -> set[str]:
    inner = (_names(held) for held in code.co_consts if isinstance(held, CodeType))
    return set(code.co_names).union(*inner)


def _content(cell: Any) -> Any:
    with suppress(ValueError):  # The variable has no value yet.
        return cell.cell_contents


def _digest(value: Any, depth: int = 0) -> Any:
    """Return something that differs once the value has changed."""
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _digest(value.get_state())
    if type(value) is random.Random:
        return hash(value.getstate())
    if type(value).__module__.startswith("torch") and hasattr(value, "_version"):
        return id(value), value._version  # torch counts a tensor's changes.
    if depth < _DEEPEST:
        if isinstance(value, dict):
            return [(repr(key), _digest(item, depth + 1)) for key, item in list(value.items())]
        if isinstance(value, list | tuple | set | deque):
            return [_digest(item, depth + 1) for item in list(value)]
        is_data = not callable(value) and not isinstance(value, ModuleType)
        if is_data and hasattr(value, "__dict__") and type(value).__module__ != "logging":
            return _digest(vars(value), depth + 1)
    return id(value)
