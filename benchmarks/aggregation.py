"""Time screening, drift and averaging against Flower's stock aggregation without drift.

Run `python benchmarks/aggregation.py`; it needs about 7 GB of memory and no torch. Both sides get
the same replies, each in memory of its own, and take turns; the best time of each counts.
"""

import argparse
import logging
import math
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Parameters, Status
from flwr.server.strategy import FedAvg as FitFedAvg
from flwr.serverapp.strategy import FedAvg, Strategy
from models import MODELS, random_model
from timing import best_times

from unbitrium_flwr import DriftStrategy, LegacyDriftStrategy
from unbitrium_flwr.metrics.npy import encode
from unbitrium_flwr.strategies.flower.records import to_record

with suppress(ImportError):  # newer Flower builds messages only inside a run
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1

CASES = [
    ("Logistic regression", 10),
    ("LeNet", 10),
    ("LeNet", 100),
    ("LeNet", 1000),
    ("MLP", 10),
    ("MLP", 1000),
    ("ResNet-18", 10),
    ("ResNet-18", 50),
    ("Transformer", 10),
]
Tensors = dict[str, bytes]
Pair = tuple[Callable[[], object], Callable[[], object]]


def message_api(model: Tensors, clients: list[Tensors]) -> Pair:
    stock, wrapped = (
        aggregation_of(strategy, model, clients) for strategy in (FedAvg(), DriftStrategy(FedAvg()))
    )
    return stock, wrapped


def aggregation_of(
    strategy: Strategy, model: Tensors, clients: list[Tensors], **metrics: float
) -> Callable[[], object]:
    """Return a call of `aggregate_train` on these clients' replies."""
    grid = SimpleNamespace(get_node_ids=lambda: range(2, len(clients) + 2))
    sent = strategy.configure_train(1, to_record(model), ConfigRecord(), grid)
    replies = [
        Message(
            RecordDict(
                {
                    "arrays": to_record(client),
                    "metrics": MetricRecord({"num-examples": 100 + k, "loss": 0.5, **metrics}),
                }
            ),
            reply_to=message,
        )
        for k, (message, client) in enumerate(zip(sent, clients, strict=True))
    ]
    return lambda: strategy.aggregate_train(1, replies)


def encoded_models(name: str, count: int, dtype: str = "float32") -> tuple[Tensors, list[Tensors]]:
    """Return a global model, and that many clients' models."""
    arrays = random_model(name, dtype)
    model, *clients = (
        {key: encode((a * (1 + 0.01 * k)).astype(a.dtype)) for key, a in arrays.items()}
        for k in range(count + 1)
    )
    return model, clients


def fit_api(model: Tensors, clients: list[Tensors]) -> Pair:
    def parameters(tensors: Tensors) -> Parameters:
        return Parameters(list(tensors.values()), "numpy.ndarray")

    stock, wrapped = FitFedAvg(), LegacyDriftStrategy(FitFedAvg())
    proxies = [SimpleNamespace(cid=str(k)) for k in range(len(clients))]
    manager = SimpleNamespace(num_available=lambda: len(proxies), sample=lambda **_: proxies)
    wrapped.configure_fit(1, parameters(model), manager)
    results = [
        (proxy, FitRes(Status(Code.OK, ""), parameters(client), 100 + k, {}))
        for k, (proxy, client) in enumerate(zip(proxies, clients, strict=True))
    ]
    return (
        lambda: stock.aggregate_fit(1, results, []),
        lambda: wrapped.aggregate_fit(1, results, []),
    )


def peak_memory(run: Callable[[], object]) -> int:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def report(name: str, count: int, dtype: str, seconds: float) -> None:
    model, clients = encoded_models(name, count, dtype)
    size = sum(map(len, model.values()))
    parameters = sum(map(math.prod, MODELS[name].values()))
    for api, build in (("Message", message_api), ("fit", fit_api)):
        pair = build(model, clients)
        stock, wrapped = best_times(pair, seconds)
        extra = peak_memory(pair[1])
        print(
            f"| {name} | {parameters:,} | {count} | {api} | {stock * 1e3:.2f} | "
            f"{wrapped * 1e3:.2f} | {stock / wrapped:.1f} | "
            f"{extra / 1e6:.2f} MB = {extra / size:.1f} models |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="only this model")
    parser.add_argument("--dtype", default="float32", choices=["float16", "float32", "float64"])
    parser.add_argument("--seconds", type=float, default=1.0, help="least time for each row")
    args = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    print("| Model | Parameters | Clients | API | Stock (ms) | Wrapped (ms) | Speed-up | Memory |")
    print("|---|--:|--:|---|--:|--:|--:|--:|")
    for name, count in CASES:
        if not args.model or name in args.model:
            report(name, count, args.dtype, args.seconds)


if __name__ == "__main__":
    main()
