"""The wrapper for Flower's fit API, `flwr.server.strategy`."""

import math
from collections.abc import Iterable
from typing import Unpack

from flwr.common import EvaluateIns, EvaluateRes, FitIns, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg, Strategy

from unbitrium_flwr.strategies import fit_inbox
from unbitrium_flwr.strategies.reply import spelled_out
from unbitrium_flwr.strategies.rounds import DriftOptions, Rounds
from unbitrium_flwr.strategies.traits import Traits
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
        **options: Unpack[DriftOptions],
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
        self._rounds = Rounds(Traits(inner, FedAvg, hooks=("aggregate_fit",)), options)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Return the inner strategy's initial model."""
        return self.inner.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Return the inner strategy's instructions, and note the model that they carry."""
        if self.stop_reason:  # Flower's server then skips each remaining round.
            return []
        instructions = self.inner.configure_fit(server_round, parameters, client_manager)
        # A subclass may send a changed model, and clients start from that.
        sent = [ins.parameters for _, ins in instructions]
        if sent and all(other.tensors == sent[0].tensors for other in sent):
            parameters = sent[0]
        tensors = fit_inbox.decode(parameters, self._rounds.traits.raw_float32)
        names = self._names if self._names and tensors else list(map(str, range(len(tensors))))
        if len(names) != len(tensors):
            raise ValueError(f"names= has {len(names)} names for a model of {len(tensors)} arrays")
        self._rounds.begin(dict(zip(names, tensors, strict=True)), len(instructions))
        return [(client, self._steered(ins)) for client, ins in instructions]

    def _steered(self, ins: FitIns) -> FitIns:
        changes = self._rounds.steering.changes(ins.config, fit_api=True)
        return FitIns(ins.parameters, {**ins.config, **changes}) if changes else ins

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
        """
        if self.stop_reason:
            return None, {}
        inbox = fit_inbox.FitInbox(self.inner, self._rounds, results, failures)
        model, metrics = self._rounds.finish(server_round, inbox)
        if model is None:
            return None, metrics
        tensor_type = inbox.tensor_type or "numpy.ndarray"
        return fit_inbox.encode(model, tensor_type, self._rounds.traits.raw_float32), metrics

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
        replies = [fit_inbox.weighed(pair) for pair in results]
        unfit = [reply for reply in replies if not math.isfinite(reply.source[1].loss)]
        if len(unfit) < len(replies):  # if no loss is finite, that is the result
            for reply in unfit:
                reply.reject("its loss is not finite")
        accepted = self._rounds.screen_evaluation(
            server_round,
            replies,
            lambda r: f"{r.source[1].loss} {spelled_out(r.source[1].metrics)}",
        )
        if accepted is None:
            return None, {}
        rejected = [reply.source for reply in replies if reply.fault]
        name = "evaluate_metrics_aggregation_fn"
        with self._rounds.traits.replacing(name, fit_inbox.tolerant(self._rounds, name)):
            return self.inner.aggregate_evaluate(
                server_round, [reply.source for reply in accepted], [*failures, *rejected]
            )

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        """Return the inner strategy's evaluation of the global model."""
        return self.inner.evaluate(server_round, parameters)
