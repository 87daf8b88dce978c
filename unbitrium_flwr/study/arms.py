"""From the `[[arms]]` of a study's file to named arms, each with the grid that it is tuned on.

An algorithm's options are spelled `options.NAME` here, so that they are keys like any other.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unbitrium_flwr.algorithms import TITLES
from unbitrium_flwr.app.settings import RunSettings
from unbitrium_flwr.report.wording import spelled

MAX_RUNS = 10_000
OPTION = "options."
_COLUMNS = ("arm", "round", "seeds", "accuracy", "loss")


@dataclass(frozen=True)
class Arm:
    """What an arm sets, and the values that it tries for other keys."""

    name: str
    settings: dict[str, Any]
    grid: dict[str, list[Any]]


def read_arms(tables: Sequence[Any], shared: Mapping[str, Any], *, tuned: bool) -> list[Arm]:
    """Return the arms. An arm's lists are its grid if `tuned`, and else make one arm a value."""
    arms = []
    for table in map(normalized, tables):
        name, grid = table.pop("name", None), read_grid("tune", table.pop("tune", {}))
        lists = {key: value for key, value in table.items() if _is_list_of_values(key, value)}
        for key in grid.keys() & table.keys():
            raise ValueError(f"{key} is both set and tuned in one arm; keep one")
        if tuned:
            table = {key: value for key, value in table.items() if key not in lists}
            grid, lists = read_grid("an arm", lists) | grid, {}
        for chosen in points(lists):
            own = table | chosen
            title = " ".join([str(name), *_spelled(chosen)]) if name else _title(shared, own)
            arms.append(Arm(title, own, grid))
    refuse_repeats("arm name", [arm.name for arm in arms])
    return arms


def read_grid(where: str, table: Any) -> dict[str, list[Any]]:
    """Check a table that has a list of values for each key."""
    if not isinstance(table, Mapping):
        raise ValueError(f"{where} must be a table, as in {{ lr = [0.03, 0.1] }}, not {table!r}")
    grid = normalized(table)
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise ValueError(f"in {where}, {key} needs a valid list of values, not {values!r}")
        refuse_repeats(f"{key} value", values)
    return grid


def points(grid: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """Yield every combination of the grid's values."""
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise ValueError(f"{', '.join(grid)} make {count:,} runs; the limit is {MAX_RUNS:,}")
    for values in itertools.product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def normalized(table: Mapping[str, Any]) -> dict[str, Any]:
    """Accept `Local_Epochs` for `local-epochs`, and give each option a key of its own."""
    pairs = []
    for written, value in table.items():
        head, dot, option = str(written).strip().partition(".")
        key = head.lower().replace("_", "-") + dot + option
        if key == "options" and isinstance(value, Mapping):
            pairs += [(OPTION + name, one) for name, one in value.items()]
        else:
            pairs.append((key, value))
    refuse_repeats("key", [key for key, _ in pairs])
    return dict(pairs)


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Put the options back into one table."""
    plain = {key: value for key, value in settings.items() if not key.startswith(OPTION)}
    if options := {key.removeprefix(OPTION): settings[key] for key in settings if key not in plain}:
        whole = RunSettings.parse({"options": plain.get("options", {})}).options
        plain["options"] = whole | options
    return plain


def as_columns(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Name each option as tables do: without `options.`, unless that name is taken."""
    taken = {*RunSettings.key_names(), *_COLUMNS}
    return {
        key if key.removeprefix(OPTION) in taken else key.removeprefix(OPTION): value
        for key, value in settings.items()
    }


def refuse_repeats(what: str, values: list[Any]) -> None:
    """Raise if a value occurs twice."""
    seen = set()
    for text in map(repr, values):
        if text in seen:
            raise ValueError(f"the {what} {text} occurs twice")
        seen.add(text)


def _is_list_of_values(key: str, value: Any) -> bool:
    """Where a list is one value, as for `augment`, a list of lists is several."""
    if not (isinstance(value, list) and value):
        return False
    return key not in RunSettings.LIST_KEYS or all(isinstance(one, list) for one in value)


def _spelled(settings: Mapping[str, Any]) -> list[str]:
    return [spelled({key: value}) for key, value in as_columns(settings).items()]


def _title(shared: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    strategy = str({**shared, **own}.get("strategy", "fedavg"))
    title = TITLES.get(strategy.lower(), strategy)
    return " ".join([title, *_spelled({k: v for k, v in own.items() if k != "strategy"})])
