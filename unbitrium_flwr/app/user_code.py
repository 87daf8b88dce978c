"""Find the user's code that a run loads, and fingerprint what it does."""

import ast
import difflib
import hashlib
import importlib.machinery
import os
import symtable
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from unbitrium_flwr.results.launches import LIBRARIES
from unbitrium_flwr.training.imports import import_function

_PACKAGE = Path(__file__).parents[1].name
# Each launch records their versions.
_KNOWN = {name.replace("-", "_") for name in LIBRARIES} | set(sys.stdlib_module_names)
_INSTALLED = {"site-packages", "dist-packages"}
# With these, code loads modules that no import statement shows.
_LOADERS = {
    *("__import__", "import_module", "spec_from_file_location", "SourceFileLoader", "exec"),
    *("run_path", "run_module", "addsitedir", "sys.path"),
}
_MAKE_NAMES = {"__getattr__", "globals", "locals", "vars", "setattr"}


class _Parsed(NamedTuple):
    digest: str
    imports: tuple[tuple[int, str], ...]  # Each with the number of its leading dots.
    loads_by_name: bool
    defines: frozenset[str] | None  # None where only running the module can tell.


def code_fingerprints(import_paths: Mapping[str, str], code_dir: str) -> dict[str, str]:
    """Return a hash for each MODULE:NAME, over its module and the user's modules that it imports.

    Comments, docstrings and formatting do not count. Nor does a data function: its data do.
    """
    return {
        f"code of the {what}": _fingerprint(path, code_dir)
        for what, path in import_paths.items()
        if what != "dataset"
    }


def file_fingerprints(import_paths: Mapping[str, str], code_dir: str) -> dict[str, str]:
    """Return what version 1 of the results format stored in place of `code_fingerprints`."""
    return {
        f"{what}'s file": hashlib.sha256(source_file(path, code_dir).read_bytes()).hexdigest()
        for what, path in import_paths.items()
        if what in ("model", "controller")
    }


def source_file(import_path: str, code_dir: str) -> Path:
    """Return the file behind `module:name`."""
    module = import_path.partition(":")[0]
    if (path := dict(_files_along(module, code_dir)).get(module)) is None:
        place = Path(code_dir).absolute()
        raise ValueError(f"cannot find the module of {import_path!r} in {place}")
    return path


def check_name(import_path: str, code_dir: str) -> None:
    """Raise if the module cannot be parsed, or plainly lacks the name."""
    path, name = source_file(import_path, code_dir), import_path.partition(":")[2]
    defined = _parse(path).defines
    if defined is not None and name.partition(".")[0] not in defined:
        close = difflib.get_close_matches(name, defined, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{path} defines no {name!r}.{hint}")


@contextmanager
def imported_afresh(import_paths: Iterable[str], code_dir: str) -> Iterator[None]:
    """Let this block import the user's modules as they are on disk, and leave none behind."""
    search_path, before = list(sys.path), dict(sys.modules)
    files: set[Path] = set()
    packages: set[str] = set()
    importlib.invalidate_caches()
    try:
        for import_path in import_paths:
            own = {n: p for n, p in _files_loaded(import_path, code_dir).items() if _is_own(p)}
            files.update(own.values())
            packages.update(name.partition(".")[0] for name in own if not name.endswith(".py"))
        packages |= _forget(packages, files)
        yield
    finally:
        packages |= _forget(packages, files)
        sys.modules.update({n: m for n, m in before.items() if n.partition(".")[0] in packages})
        sys.path[:] = search_path


def _forget(packages: set[str], files: set[Path]) -> set[str]:
    """Take these packages, and those that hold one of the files, out of `sys.modules`."""
    names = {str(path) for path in files}
    loaded = dict(sys.modules) if files else {}
    holding = [n for n, m in loaded.items() if getattr(m, "__dict__", {}).get("__file__") in names]
    tops = {*packages, *(name.partition(".")[0] for name in holding)} - {"__main__", _PACKAGE}
    for name in loaded:
        if name.partition(".")[0] in tops:
            del sys.modules[name]
    return tops


def _fingerprint(import_path: str, code_dir: str) -> str:
    files = _files_loaded(import_path, code_dir)
    digests = sorted((name, _parse(path).digest) for name, path in files.items())
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _files_loaded(import_path: str, code_dir: str) -> dict[str, Path]:
    """Follow imports, in functions too, and return each module's file by its name."""
    source_file(import_path, code_dir)
    entry = import_path.partition(":")[0]
    files: dict[str, Path] = {}
    waiting, seen = [entry], {entry}
    while waiting:
        top = (wanted := waiting.pop()).partition(".")[0]
        if top == _PACKAGE or (top in _KNOWN and not _find(top, [code_dir])):
            continue
        for name, path in _files_along(wanted, code_dir):
            if name in files or not (_is_own(path) or top == entry.partition(".")[0]):
                continue
            files[name], parsed = path, _parse(path)
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            imported = {_absolute(package, *one) for one in parsed.imports}
            waiting += sorted(imported - seen)
            seen |= imported
            if parsed.loads_by_name and _is_own(path):
                import_function(import_path, code_dir)  # It may add to `sys.path`.
                files |= _modules_below(path.parents[name.count(".")])
    return files


def _absolute(package: str, dots: int, name: str) -> str:
    if not dots:
        return name
    parts = package.split(".")
    return ".".join([*parts[: len(parts) - dots + 1], name]).strip(".")


def _files_along(module: str, code_dir: str) -> Iterator[tuple[str, Path]]:
    """Yield the name and file of each package on the way to a module, and of the module."""
    name, places = "", [code_dir, *sys.path]
    for part in module.split("."):
        spec = _find(part, places)
        if spec is None and not name and part:  # An editable install may have its own finder.
            spec = next(filter(None, (f.find_spec(part, None) for f in sys.meta_path)), None)
        if spec is None:
            return
        name = f"{name}.{part}" if name else part
        if spec.has_location and spec.origin:
            yield name, Path(spec.origin)
        places = list(spec.submodule_search_locations or [])


def _find(name: str, places: list[str]) -> importlib.machinery.ModuleSpec | None:
    return importlib.machinery.PathFinder.find_spec(name, places) if name and places else None


def _is_own(path: Path) -> bool:
    return _INSTALLED.isdisjoint(path.parts)


def _modules_below(folder: Path) -> dict[str, Path]:
    files = {}
    for parent, folders, names in os.walk(folder):
        if "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in _INSTALLED]
        for path in (Path(parent, name) for name in names if name.endswith(".py")):
            with suppress(OSError, ValueError):  # What cannot be parsed is not loaded.
                _parse(path)
                files[path.relative_to(folder).as_posix()] = path
    return files


def _parse(path: Path) -> _Parsed:
    content = path.read_bytes()
    if path.suffix != ".py":
        return _Parsed(hashlib.sha256(content).hexdigest(), (), False, None)
    try:
        return _parse_source(content)
    except SyntaxError as error:
        line = (error.text or "").strip()
        raise ValueError(f"{path}, line {error.lineno}: {error.msg}\n    {line}") from None


@lru_cache(maxsize=4096)
def _parse_source(content: bytes) -> _Parsed:
    tree = ast.parse(content)
    imports, names = [], set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            inside = [".".join(filter(None, [node.module, alias.name])) for alias in node.names]
            imports += [(node.level, name) for name in inside]
            names |= {*inside, *(alias.name for alias in node.names)}
        elif isinstance(node, ast.Attribute):
            names |= {node.attr, f"{getattr(node.value, 'id', '')}.{node.attr}"}
        elif isinstance(node, ast.Name):
            names.add(node.id)
    digest = hashlib.sha256(repr(_meaning(tree)).encode()).hexdigest()
    loads_by_name = not _LOADERS.isdisjoint(names)
    defines = frozenset(symtable.symtable(ast.unparse(tree), "", "exec").get_identifiers())
    open_ended = loads_by_name or "*" in names or not _MAKE_NAMES.isdisjoint(names | defines)
    return _Parsed(digest, tuple(imports), loads_by_name, None if open_ended else defines)


def _meaning(node: Any) -> Any:
    """Return a syntax tree as lists. Unlike `ast.dump`, it is the same on every Python."""
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _meaning(value)) for name, value in ast.iter_fields(node)]
        return [type(node).__name__, *(pair for pair in fields if pair[1] not in (None, []))]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)
