"""Find an algorithm's parts, and share its options out among them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy

from unbitrium_flwr._signature import signature
from unbitrium_flwr.algorithms import TITLES
from unbitrium_flwr.training.imports import import_function
from unbitrium_flwr.training.local.rule import ClientRule

# These need nothing of the server, so they go with any.
CLIENT_ONLY = ("moon", "fedsam", "fedlc")
# A study draws the cohorts and does the scoring.
_STUDYS_OWN = {"min_available_nodes"} | {
    name for kind in ("train", "evaluate") for name in (f"fraction_{kind}", f"min_{kind}_nodes")
}


@dataclass(frozen=True)
class Algorithm:
    """What makes the server's strategy, and the clients' rules or their whole ClientApp."""

    server: Callable[..., Any]
    rules: tuple[Callable[..., Any], ...] = ()
    app: ClientApp | None = None

    @classmethod
    def named(cls, strategy: str, client: str = "", code_dir: str = "") -> Algorithm:
        """Find the parts. A client rule comes on top of a built-in algorithm's own."""
        if strategy in TITLES:
            module = import_module(f"{__package__}.{strategy}")
            server, rules = module.Server, (module.Rule,) if hasattr(module, "Rule") else ()
        else:
            server, rules = import_function(strategy, code_dir), ()
        if not callable(server):
            raise ValueError(f"{strategy} must be a class or a function: each run needs its own")
        if not client:
            return cls(server, rules)
        own = import_function(
            f"{__package__}.{client}:Rule" if client in TITLES else client, code_dir
        )
        if not isinstance(own, ClientApp):
            if not callable(own):
                raise ValueError(f"{client} must be a subclass of ClientRule, or a ClientApp")
            return cls(server, tuple(dict.fromkeys((own, *rules))))
        if strategy in (*CLIENT_ONLY, "feddyn", "fedacg"):
            raise ValueError(f"{strategy} changes the local loop, which {client} would replace")
        return cls(server, app=own)

    def option_names(self) -> set[str] | None:
        """Return the options that the parts take, with hyphens, or None if one takes any."""
        names = [_keywords(part) for part in (self.server, *self.rules)]
        if self.app is not None or None in names:
            return None
        return {name.replace("_", "-") for part in names for name in part or ()} - {
            name.replace("_", "-") for name in _STUDYS_OWN
        }

    def build_server(self, options: Mapping[str, Any]) -> Strategy:
        """Return a new strategy."""
        if taken := sorted(_STUDYS_OWN & {key.replace("-", "_") for key in options}):
            raise ValueError(f"options: the study samples the clients, so {taken[0]} has no effect")
        strategy = _build(self.server, options)
        if not isinstance(strategy, Strategy):
            raise ValueError(
                f"strategy must make a flwr.serverapp.strategy.Strategy, not a {_kind(strategy)}"
            )
        return strategy

    def build_rules(self, options: Mapping[str, Any]) -> list[ClientRule]:
        """Return new rules, for one client's round."""
        rules = [_build(make, options) for make in self.rules]
        for rule in rules:
            if not isinstance(rule, ClientRule):
                raise ValueError(f"client must be a ClientRule or a ClientApp, not a {_kind(rule)}")
        return rules


def _kind(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


def _keywords(make: Callable[..., Any]) -> set[str] | None:
    parameters = signature(make).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {p.name for p in parameters if p.kind is not p.VAR_POSITIONAL}


def _build(make: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    names = _keywords(make)
    spelled = {key.replace("-", "_"): value for key, value in options.items()}
    given = {key: value for key, value in spelled.items() if names is None or key in names}
    try:
        signature(make).bind(**given)
    except TypeError as error:
        raise ValueError(f"options: {getattr(make, '__name__', make)} is {error}") from None
    return make(**given)
