"""Time the server's work with drift against Flower's stock strategies without it.

Run `python benchmarks/aggregation.py`; it needs about 7 GB of memory and no torch. Both sides get
the same replies, each in memory of its own, and take turns; the best time of each counts.
"""

import argparse
import gc
import logging
import math
import tracemalloc
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import flwr.server.strategy
import flwr.serverapp.strategy
import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Parameters, Status
from flwr.supercore.task_identity import TaskIdentity
from models import MODELS, random_model
from timing import best_times, clock, least_results

from unbitrium_flwr import DriftController, DriftStrategy, LegacyDriftStrategy
from unbitrium_flwr.metrics.npy import encode, view
from unbitrium_flwr.strategies import FedNova
from unbitrium_flwr.strategies.flower.records import to_record, to_tensors

TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1  # for building messages

# The global model's relative step. A rough one makes the wrapper look for signs of harm.
STEPS = {"calm": 0.01, "rough": 0.5}
SIZES = ["Logistic regression", "LeNet", "MLP", "ResNet-18"]
AVERAGES = [(model, 10, kind) for model in SIZES for kind in STEPS]
AVERAGES += [("LeNet", 1000, "calm"), ("MLP", 100, "calm"), ("Transformer", 10, "calm")]
AUTO = "FedAvg, auto"
ROUNDS = [(s, model, 10) for s in (AUTO, "FedAvgM", "FedAdam", "FedYogi") for model in SIZES]
ROUNDS += [(AUTO, model, 50) for model in SIZES[:3]]
ROUNDS += [(s, model, 10) for s in ("FedNova", "FedMedian", "Krum") for model in ("LeNet", "MLP")]
SETTINGS = {"FedAvgM": {"server_momentum": 0.9}, "FedAdam": {"eta": 1e-3}, "FedYogi": {"eta": 1e-3}}
METRICS = {"loss": 0.5, "nova-steps": 10}

Tensors = dict[str, bytes]


class MessageApi:
    name, wrap = "Message", DriftStrategy
    pack, unpack = staticmethod(to_record), staticmethod(to_tensors)

    def __init__(self, clients: int) -> None:
        self.clients = clients
        self.grid = SimpleNamespace(get_node_ids=lambda: range(2, clients + 2))

    def stock(self, name: str, model: Tensors):
        return getattr(flwr.serverapp.strategy, name)(**SETTINGS.get(name, {}))

    def configure(self, strategy, number: int, model):
        return list(strategy.configure_train(number, model, ConfigRecord(), self.grid))

    def sent(self, messages):
        return messages[0].content["arrays"]

    def aggregation(self, strategy, number: int, messages, clients: list[Tensors]) -> Callable:
        replies = []
        for k, (message, client) in enumerate(zip(messages, clients, strict=True)):
            metrics = MetricRecord({"num-examples": 100 + k, **METRICS})
            content = RecordDict({"arrays": to_record(client), "metrics": metrics})
            replies.append(Message(content, reply_to=message))
        return partial(strategy.aggregate_train, number, replies)


class FitApi:
    name, wrap = "fit", LegacyDriftStrategy

    def __init__(self, clients: int) -> None:
        self.clients = clients
        proxies = [SimpleNamespace(cid=str(k)) for k in range(clients)]
        self.manager = SimpleNamespace(num_available=lambda: clients, sample=lambda **_: proxies)

    def pack(self, model: Tensors) -> Parameters:
        return Parameters(list(model.values()), "numpy.ndarray")

    def unpack(self, model: Parameters) -> Tensors:
        return {str(position): data for position, data in enumerate(model.tensors)}

    def stock(self, name: str, model: Tensors):
        make = getattr(flwr.server.strategy, name)
        return make(initial_parameters=self.pack(model), **SETTINGS.get(name, {}))

    def configure(self, strategy, number: int, model):
        return strategy.configure_fit(number, model, self.manager)

    def sent(self, instructions):
        return instructions[0][1].parameters

    def aggregation(self, strategy, number: int, instructions, clients: list[Tensors]) -> Callable:
        results = [
            (proxy, FitRes(Status(Code.OK, ""), self.pack(client), 100 + k, dict(METRICS)))
            for k, ((proxy, _), client) in enumerate(zip(instructions, clients, strict=True))
        ]
        return partial(strategy.aggregate_fit, number, results, [])


def trained(model: Tensors, count: int, step: float, shift: int = 1) -> list[Tensors]:
    """Return clients' models. Updates with different shifts are unrelated, as under high skew."""
    clients: list[Tensors] = [{} for _ in range(count)]
    for name, data in model.items():
        array = view(data)
        update = step * ("var" not in name) * np.roll(array, shift) if array.ndim else 1
        moved = np.array(array + update / 2, array.dtype)
        update = np.asarray(update / count, array.dtype)
        for client in clients:
            client[name] = encode(moved)
            moved += update
    return clients


def encoded_model(name: str, dtype: str) -> Tensors:
    return {key: encode(array) for key, array in random_model(name, dtype).items()}


def peak_memory(run: Callable[[], object]) -> int:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def report_average(name: str, count: int, kind: str, args: argparse.Namespace) -> None:
    model = encoded_model(name, args.dtype)
    clients, size = trained(model, count, STEPS[kind]), sum(map(len, model.values()))
    parameters = sum(map(math.prod, MODELS[name].values()))
    for api in (MessageApi(count), FitApi(count)):
        pair = [
            api.aggregation(strategy, 1, api.configure(strategy, 1, api.pack(model)), clients)
            for strategy in (api.stock("FedAvg", model), api.wrap(api.stock("FedAvg", model)))
        ]
        stock, wrapped = best_times(pair, args.seconds)
        extra = peak_memory(pair[1])
        print(
            f"| {name} | {parameters:,} | {count} | {kind} | {api.name} | {stock * 1e3:.2f} | "
            f"{wrapped * 1e3:.2f} | {stock / wrapped:.2f} | "
            f"{extra / 1e6:.2f} MB = {extra / size:.1f} models |",
            flush=True,
        )


class Run:
    """Successive rounds of a strategy, with clients that keep the first model's types."""

    def __init__(self, api: MessageApi | FitApi, strategy, model: Tensors, kind="calm") -> None:
        self.api, self.strategy, self.first, self.model = api, strategy, model, api.pack(model)
        self.step, self.number, self.metrics = STEPS[kind], 0, {}
        self.held = self.peak = 0  # bytes while clients train, and beside their replies

    def time_round(self) -> float:
        """Return the time of configuring and aggregating."""
        api, self.number, start = self.api, self.number + 1, clock()
        messages = api.configure(self.strategy, self.number, self.model)
        configuring = clock() - start
        if tracemalloc.is_tracing():
            gc.collect()  # Flower leaves arrays in reference cycles
        self.held = tracemalloc.get_traced_memory()[0]
        clients = trained(self._received(messages), api.clients, self.step, shift=self.number)
        aggregate = api.aggregation(self.strategy, self.number, messages, clients)
        tracemalloc.reset_peak()
        replies, start = tracemalloc.get_traced_memory()[0] - self.held, clock()
        self.model, self.metrics = aggregate()
        aggregating = clock() - start
        self.peak = tracemalloc.get_traced_memory()[1] - replies
        return configuring + aggregating

    def _received(self, messages) -> Tensors:
        pairs = zip(
            self.first.items(), self.api.unpack(self.api.sent(messages)).values(), strict=True
        )
        return {n: encode(view(d).astype(view(like).dtype, copy=False)) for (n, like), d in pairs}

    def warm_up(self, auto: bool) -> None:
        """Run until every state exists, and momentum and averaging are both at work."""
        for _ in range(4 if auto else 1):
            self.time_round()
        if auto and not (self.metrics["control-momentum"] and self.metrics["control-averaging"]):
            raise RuntimeError(f"Momentum or averaging is off: {self.metrics}")


def report_round(strategy: str, name: str, count: int, args: argparse.Namespace) -> None:
    model, auto = encoded_model(name, args.dtype), strategy == AUTO
    beside = "FedAvg" if auto or strategy == "FedNova" else strategy
    for api in (MessageApi(count), FitApi(count))[: 2 if auto or strategy in SETTINGS else 1]:
        inner = FedNova() if strategy == "FedNova" else api.stock(beside, model)
        wrapper = api.wrap(inner, controller=DriftController.auto() if auto else None)
        runs = [Run(api, one, model) for one in (api.stock(beside, model), wrapper)]
        runs[0].warm_up(auto=False)
        runs[1].warm_up(auto)
        stock, wrapped = least_results([run.time_round for run in runs], args.seconds)
        print(
            f"| {strategy} | {beside} | {name} | {count} | {api.name} | {stock * 1e3:.2f} | "
            f"{wrapped * 1e3:.2f} | {stock / wrapped:.2f} |",
            flush=True,
        )


def report_memory(name: str, kind: str, args: argparse.Namespace) -> None:
    """Print how many more copies of the model FedAvg with auto takes than stock FedAvg."""
    model = encoded_model(name, args.dtype)
    for api in (MessageApi(3), FitApi(3)):
        used = []
        for auto in (False, True):
            strategy = api.stock("FedAvg", model)
            strategy = api.wrap(strategy, controller=DriftController.auto()) if auto else strategy
            run = Run(api, strategy, model, kind)
            tracemalloc.start()
            run.warm_up(auto)
            run.time_round()
            tracemalloc.stop()
            used.append(np.array([run.held, run.peak]))
        held, peak = (used[1] - used[0]) / sum(map(len, model.values()))
        print(f"| {name} | {kind} | {api.name} | {held:.1f} | {peak:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=["average", "rounds", "memory"], help="only this table")
    parser.add_argument("--model", choices=MODELS, action="append", help="only this model")
    parser.add_argument("--strategy", action="append", help="only this one, in the rounds")
    parser.add_argument("--dtype", default="float32", choices=["float16", "float32", "float64"])
    parser.add_argument("--seconds", type=float, default=0.4, help="least time for each row")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    models, times = args.model or MODELS, "API | Stock (ms) | Wrapped (ms) | Speed-up |"
    if args.table in (None, "average"):
        print("\nFedAvg's aggregation with drift; the goal is 2.2.\n")
        print(f"| Model | Parameters | Clients | Round | {times} Memory |\n{'|---' * 9}|")
        for name, count, kind in AVERAGES:
            if name in models:
                report_average(name, count, kind, args)
    if args.table in (None, "rounds"):
        print("\nConfiguring and aggregating; the goal for auto and the optimisers is 2.\n")
        print(f"| With drift | Beside | Model | Clients | {times}\n{'|---' * 8}|")
        for strategy, name, count in ROUNDS:
            if name in models and strategy in (args.strategy or [strategy]):
                report_round(strategy, name, count, args)
    if args.table in (None, "memory"):
        print("\nCopies of the model that auto takes beyond stock FedAvg; it may hold 3.\n")
        print(f"| Model | Round | API | Held while clients train | At the peak |\n{'|---' * 5}|")
        for name in args.model or ["ResNet-18"]:
            for kind in STEPS:
                report_memory(name, kind, args)


if __name__ == "__main__":
    main()
