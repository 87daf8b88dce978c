"""Time the server's work with drift against Flower's stock strategies without it.

Run `python benchmarks/aggregation.py`; it needs about 7 GB of memory and no torch. Both sides get
the same replies, each in memory of its own, and take turns; the best time of each counts.
"""

import argparse
import logging
import math
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import flwr.server.strategy
import flwr.serverapp.strategy
import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Parameters, Status
from models import MODELS, random_model
from timing import best_times, clock, least_results, seconds_of

from unbitrium_flwr import DriftController, DriftStrategy, LegacyDriftStrategy
from unbitrium_flwr.metrics.npy import encode, view
from unbitrium_flwr.strategies import FedNova
from unbitrium_flwr.strategies.flower.records import to_record, to_tensors

with suppress(ImportError):  # newer Flower builds messages only inside a run
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1

# The global model's relative step. A rough one makes the wrapper look for signs of harm.
STEPS = {"calm": 0.01, "rough": 0.5}
AVERAGES = [
    ("Logistic regression", 10, "calm"),
    ("Logistic regression", 10, "rough"),
    ("LeNet", 10, "calm"),
    ("LeNet", 10, "rough"),
    ("LeNet", 100, "calm"),
    ("LeNet", 1000, "calm"),
    ("MLP", 10, "calm"),
    ("MLP", 10, "rough"),
    ("MLP", 1000, "calm"),
    ("ResNet-18", 10, "calm"),
    ("ResNet-18", 10, "rough"),
    ("ResNet-18", 50, "calm"),
    ("Transformer", 10, "calm"),
]
STRATEGIES = ["FedAvg, auto", "FedAvgM", "FedAdam", "FedYogi", "FedNova", "FedMedian", "Krum"]
SETTINGS = {"FedAvgM": {"server_momentum": 0.9}, "FedAdam": {"eta": 1e-3}, "FedYogi": {"eta": 1e-3}}
METRICS = {"loss": 0.5, "nova-steps": 10}

Tensors = dict[str, bytes]


class MessageApi:
    name, wrap = "Message", DriftStrategy
    pack, unpack = staticmethod(to_record), staticmethod(to_tensors)

    def __init__(self, clients: int) -> None:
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
        update = step * np.roll(array, shift) if array.ndim else 1
        for k, client in enumerate(clients):
            moved = array + update * (0.5 + k / count) if "var" not in name else array
            client[name] = encode(np.asarray(moved, array.dtype))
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
            f"{wrapped * 1e3:.2f} | {stock / wrapped:.1f} | "
            f"{extra / 1e6:.2f} MB = {extra / size:.1f} models |",
            flush=True,
        )


class Run:
    """Successive rounds of a strategy, with clients that keep the first model's types."""

    def __init__(self, api: MessageApi | FitApi, strategy, model: Tensors) -> None:
        self.api, self.strategy, self.first, self.model = api, strategy, model, api.pack(model)
        self.number, self.metrics = 0, {}

    def time_round(self) -> float:
        """Return the time of configuring and aggregating."""
        api, self.number, start = self.api, self.number + 1, clock()
        messages = api.configure(self.strategy, self.number, self.model)
        configuring = clock() - start
        pairs = zip(self.first.items(), api.unpack(api.sent(messages)).values(), strict=True)
        sent = {n: encode(view(data).astype(view(like).dtype)) for (n, like), data in pairs}
        clients = trained(sent, 10, STEPS["calm"], shift=self.number)
        aggregate = api.aggregation(self.strategy, self.number, messages, clients)
        results = []
        aggregating = seconds_of(lambda: results.extend(aggregate()))
        self.model, self.metrics = results
        return configuring + aggregating


def report_strategy(strategy: str, name: str, args: argparse.Namespace) -> None:
    model, auto = encoded_model(name, args.dtype), strategy.endswith("auto")
    beside = "FedAvg" if auto or strategy == "FedNova" else strategy
    for api in (MessageApi(10), FitApi(10))[: 2 if auto or strategy in SETTINGS else 1]:
        inner = FedNova() if strategy == "FedNova" else api.stock(beside, model)
        wrapper = api.wrap(inner, controller=DriftController.auto() if auto else None)
        runs = [Run(api, one, model) for one in (api.stock(beside, model), wrapper)]
        # Until every state exists, and momentum and averaging are both at work.
        for run, rounds in zip(runs, (1, 4 if auto else 1), strict=True):
            for _ in range(rounds):
                run.time_round()
        stock, wrapped = least_results([run.time_round for run in runs], args.seconds)
        if auto and not all(
            runs[1].metrics[key] for key in ("control-momentum", "control-averaging")
        ):
            raise RuntimeError(f"Momentum or averaging is off: {runs[1].metrics}")
        print(
            f"| {strategy} | {beside} | {name} | {api.name} | {stock * 1e3:.2f} | "
            f"{wrapped * 1e3:.2f} | {stock / wrapped:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=["average", "strategies"], help="only this table")
    parser.add_argument("--model", choices=MODELS, action="append", help="only this model")
    parser.add_argument("--strategy", choices=STRATEGIES, action="append", help="only this one")
    parser.add_argument("--dtype", default="float32", choices=["float16", "float32", "float64"])
    parser.add_argument("--seconds", type=float, default=0.7, help="least time for each row")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    times = "API | Stock (ms) | Wrapped (ms) | Speed-up |"
    if args.table != "strategies":
        print(f"| Model | Parameters | Clients | Round | {times} Memory |\n{'|---' * 9}|")
        for name, count, kind in AVERAGES:
            if not args.model or name in args.model:
                report_average(name, count, kind, args)
    if args.table != "average":
        print(f"\n| With drift | Beside | Model | {times}\n{'|---' * 7}|")
        for strategy in args.strategy or STRATEGIES:
            for name in args.model or ("LeNet", "ResNet-18"):
                report_strategy(strategy, name, args)


if __name__ == "__main__":
    main()
