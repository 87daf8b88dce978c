"""The wrapper for Flower's fit API, `flwr.server.strategy`."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from flwr.common import EvaluateIns, EvaluateRes, FitIns, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from unbitrium_flwr.strategies.flower import fit_inbox, privacy
from unbitrium_flwr.strategies.flower.callers import planned_rounds, secure_workflow
from unbitrium_flwr.strategies.flower.classes import Inner
from unbitrium_flwr.strategies.flower.records import NUMPY_STYPE
from unbitrium_flwr.strategies.flower.secagg.server import SecureRounds
from unbitrium_flwr.strategies.live.journal import ON_CLIENTS, ON_SERVER, TRAINING, Journal
from unbitrium_flwr.strategies.options import Options
from unbitrium_flwr.strategies.rounds import Rounds
from unbitrium_flwr.strategies.screening import Model, screen_evaluation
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
        self._journal, self._secure = Journal(self, self._rounds), SecureRounds(self._rounds)
        self._names_fitted = False
        self._tensor_type = NUMPY_STYPE

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Return the inner strategy's initial model or, after a restart, the stored one."""
        self._journal = journal = Journal(self, self._rounds)
        if planned := planned_rounds():
            journal.planned, journal.last_stage = planned, ON_CLIENTS
        initial = self.inner.initialize_parameters(client_manager)
        resumed = journal.open(initial and self._read(initial))
        return self._write(journal.model) if resumed else initial

    def _read(self, parameters: Parameters) -> Model:
        names = self._names or ()
        model = fit_inbox.named(fit_inbox.decode(parameters, self._rounds.inner.raw_float32), names)
        if names and model and not self._names_fitted and len(names) != len(model):
            raise ValueError(f"names= has {len(names)} names for a model of {len(model)} arrays")
        self._names_fitted |= bool(model)
        self._tensor_type = parameters.tensor_type or NUMPY_STYPE
        return model

    def _write(self, model: Model, tensor_type: str | None = None) -> Parameters:
        raw = self._rounds.inner.raw_float32
        return fit_inbox.encode(model, tensor_type or self._tensor_type, raw)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Return the inner strategy's instructions, and note the model that they carry."""
        rounds, journal, given = self._rounds, self._journal, self._read(parameters)
        raw, names = rounds.inner.raw_float32, self._names or ()
        journal.open(given)
        if self.stop_reason or journal.is_stored(server_round, TRAINING):
            return []  # Flower's server then skips the round.
        if workflow := secure_workflow():
            privacy.refuse_server_side_clipping(rounds.inner)
        journal.begin(server_round, journal.current(given))
        if (model := rounds.begin(journal.model)) != given:
            parameters = self._write(model)
        instructions = []
        sharing: dict[int, tuple[Parameters, list[object]]] = {}
        for client, ins in self.inner.configure_fit(server_round, parameters, client_manager):
            cid = getattr(client, "cid", "a client")
            sharing.setdefault(id(ins.parameters), (ins.parameters, []))[1].append(cid)
            changes = rounds.changes(cid, ins.config)
            instructions.append((client, FitIns(ins.parameters, {**ins.config, **changes})))
        for sent, clients in sharing.values():
            rounds.note_sent(clients, fit_inbox.named(fit_inbox.decode(sent, raw), names))
        return self._secure.prepare(server_round, workflow, instructions)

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
        journal = self._journal
        if journal.is_stored(server_round, TRAINING):
            model = journal.stored_model(server_round)
            return self._write(model) if model else None, journal.stored(server_round, TRAINING)
        if self.stop_reason:
            return None, {}
        results, masked = self._secure.unmask(results)
        inbox = fit_inbox.FitInbox(self._rounds, results, failures)
        finish = partial(self._rounds.finish, server_round, inbox, masked)
        model, metrics = journal.train(server_round, finish)
        if model is None:
            self._raise_if_all_failed(last_round=server_round == planned_rounds())
            return None, metrics
        return self._write(model, inbox.tensor_type), metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Return the inner strategy's instructions."""
        if self._journal.is_stored(server_round, ON_CLIENTS):
            return []
        configure = self.inner.configure_evaluate
        instructions = (
            [] if self.stop_reason else configure(server_round, parameters, client_manager)
        )
        if not instructions:
            self._journal.evaluated(server_round, ON_CLIENTS, None)
        return instructions

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Have the inner strategy aggregate the usable results."""
        loss, metrics = self._aggregate_evaluate(server_round, results, failures)
        self._journal.evaluated(server_round, ON_CLIENTS, _with_loss(loss, metrics))
        return loss, metrics

    def _aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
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
        journal = self._journal
        if server_round == 0:  # The initial model may have come from a client.
            journal.open(self._read(parameters))
        if journal.is_stored(server_round, ON_SERVER):
            stored = journal.stored(server_round, ON_SERVER)
            return (stored.pop("loss"), stored) if "loss" in stored else None
        evaluation = self.inner.evaluate(server_round, parameters)
        journal.evaluated(server_round, ON_SERVER, evaluation and _with_loss(*evaluation))
        return evaluation


def _with_loss(loss: float | None, metrics: dict[str, Scalar] | None) -> dict[str, Scalar]:
    return {**(metrics or {}), **({} if loss is None else {"loss": loss})}
