"""The wrapper for Flower's fit API, `flwr.server.strategy`."""

import math
from collections.abc import Iterable
from typing import Any

from flwr.common import EvaluateIns, EvaluateRes, FitIns, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from unbitrium_flwr.strategies.flower import fit_inbox
from unbitrium_flwr.strategies.flower.callers import is_last_round
from unbitrium_flwr.strategies.flower.classes import Inner
from unbitrium_flwr.strategies.flower.records import NUMPY_STYPE
from unbitrium_flwr.strategies.options import Options
from unbitrium_flwr.strategies.rounds import Rounds
from unbitrium_flwr.strategies.screening import screen_evaluation
from unbitrium_flwr.strategies.wrapper import Wrapper


class LegacyDriftStrategy(Wrapper, Strategy):
    """Add drift metrics and protection from broken clients to any fit API strategy.

    Parameters
    ----------
    inner : flwr.server.strategy.Strategy
        The strategy that samples clients and aggregates their results.
    names : iterable of str, optional
        The name of each array, such as ``model.state_dict()``. Without them the arrays are
        called "0", "1", ..., and BatchNorm statistics are recognised by their place in the list.
    **options
        As in `DriftStrategy`.

    Examples
    --------
    >>> from flwr.server.strategy import FedProx
    >>> strategy = LegacyDriftStrategy(FedProx(proximal_mu=0.1), names=["weight", "bias"])
    >>> strategy.inner.proximal_mu
    0.1
    """

    def __init__(
        self,
        inner: Strategy,
        *,
        names: Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(inner, Strategy):
            raise TypeError(
                "LegacyDriftStrategy wraps an instance of a flwr.server.strategy class, got "
                f"{inner!r}. For flwr.serverapp.strategy, use DriftStrategy."
            )
        self._names = None if names is None else list(map(str, names))
        if isinstance(names, str) or len(set(self._names or ())) != len(self._names or ()):
            raise ValueError(f"names= takes one distinct name for each array, got {names!r}")
        self.inner = inner
        self._rounds = Rounds(Inner(inner), Options.of(options))
        self._names_fitted = False
        self._tensor_type = NUMPY_STYPE

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Return the inner strategy's initial model."""
        return self.inner.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Return the inner strategy's instructions, and note the model that they carry."""
        if self.stop_reason:  # Flower's server then skips each remaining round.
            return []
        rounds, raw, names = self._rounds, self._rounds.inner.raw_float32, self._names or ()
        given = fit_inbox.named(fit_inbox.decode(parameters, raw), names)
        if names and given and not self._names_fitted and len(names) != len(given):
            raise ValueError(f"names= has {len(names)} names for a model of {len(given)} arrays")
        self._names_fitted |= bool(given)
        self._tensor_type = parameters.tensor_type or NUMPY_STYPE
        if (model := rounds.begin(given)) != given:
            parameters = fit_inbox.encode(model, self._tensor_type, raw)
        instructions = []
        sharing: dict[int, tuple[Parameters, list[object]]] = {}
        for client, ins in self.inner.configure_fit(server_round, parameters, client_manager):
            cid = getattr(client, "cid", "a client")
            sharing.setdefault(id(ins.parameters), (ins.parameters, []))[1].append(cid)
            changes = rounds.instructions.changes(cid, ins.config, fit_api=True)
            instructions.append((client, FitIns(ins.parameters, {**ins.config, **changes})))
        for sent, clients in sharing.values():
            rounds.note_sent(clients, fit_inbox.named(fit_inbox.decode(sent, raw), names))
        return instructions

    def aggregate_fit(
        self, server_round: int, results: fit_inbox.Results, failures: fit_inbox.Failures
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Screen the results, measure their drift, and aggregate the usable ones.

        Returns
        -------
        parameters : Parameters or None
            The next global model, or None if the old one stays.
        metrics : dict
            The inner strategy's metrics and the drift metrics.

        Raises
        ------
        RuntimeError
            With the clients' error, if none gave a usable reply in the whole run or in its
            first five rounds.
        """
        if self.stop_reason:
            return None, {}
        inbox = fit_inbox.FitInbox(self._rounds, results, failures)
        model, metrics = self._rounds.finish(server_round, inbox)
        if model is None:
            self._rounds.raise_if_all_failed(is_last_round(server_round))
            return None, metrics
        tensor_type = inbox.tensor_type or self._tensor_type
        return fit_inbox.encode(model, tensor_type, self._rounds.inner.raw_float32), metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Return the inner strategy's instructions."""
        if self.stop_reason:
            return []
        return self.inner.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Have the inner strategy aggregate the usable results."""
        rounds, replies = self._rounds, [fit_inbox.reply_of(pair) for pair in results]
        replies.sort(key=lambda reply: repr(reply.source[1].loss))
        accepted = screen_evaluation(replies, rounds.inner)
        rounds.reporter.rejections("evaluation", server_round, replies)
        failures = [*failures, *(reply.source for reply in replies if reply.fault)]
        if not rounds.inner.is_flowers("aggregate_evaluate"):
            return self.inner.aggregate_evaluate(
                server_round, [r.source for r in accepted], failures
            )
        if accepted and not any(reply.weight for reply in accepted):
            rounds.reporter.warn("evaluation", "Evaluation is skipped: every reply has weight 0.")
            return None, {}
        # A loss that is not finite stays out of the mean loss, but not out of the other metrics.
        finite = [
            reply for reply in accepted if reply.weight and math.isfinite(reply.source[1].loss)
        ]
        name = "evaluate_metrics_aggregation_fn"
        function = fit_inbox.metrics_function(rounds, name)
        with rounds.inner.replacing(
            name, rounds.inner.setting(name) and (lambda _: function(accepted))
        ):
            sources = [reply.source for reply in finite or accepted]
            return self.inner.aggregate_evaluate(server_round, sources, failures)

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        """Return the inner strategy's evaluation of the global model."""
        return self.inner.evaluate(server_round, parameters)
