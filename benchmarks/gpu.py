"""Time a round on one GPU: a study, stock Flower, a plain loop, and ways to take a step.

A round trains 10 clients of 600 random images, and scores 10,000. The first two get 4 workers.
Stock Flower gets ready tensors, and it alone is not asked to be deterministic.

Usage: python benchmarks/gpu.py [lenet cnn resnet18]
"""

import copy
import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
import own_models
import torch
from torch.nn.functional import cross_entropy

COHORT, ROWS, BATCH, WORKERS, ROUNDS = 10, 600, 32, 4, 8
HERE = Path(__file__).absolute().parent


def images(data_dir=None):
    rng = np.random.default_rng(0)
    pixels, labels = (
        rng.integers(256, size=(70_000, 1, 28, 28), dtype=np.uint8),
        rng.integers(10, size=70_000),
    )
    return (pixels[:60_000], labels[:60_000]), (pixels[60_000:], labels[60_000:])


def ours(name, **settings):
    """Return a round's seconds, and the hash of the final model."""
    from unbitrium_flwr.results.manifest import Manifest
    from unbitrium_flwr.study import run_study

    config = {
        **{"model": f"own_models:{name}", "dataset": "gpu:images", "code-dir": str(HERE)},
        **{"num-clients": 100, "fraction-train": 0.1, "num-server-rounds": ROUNDS, "lr": 0.01},
        **{"mixture": "dirichlet:100", "local-epochs": 1, "batch-size": BATCH, "device": "cuda"},
    }
    workers = settings.pop("workers", WORKERS)
    with tempfile.TemporaryDirectory() as out:
        run_study(config | settings, out, workers=workers, quiet=True)
        store = Manifest.read(Path(out)).runs[0].store(Path(out))
        return median(row["seconds"] for row in store.rounds()[3:]), store.outcome()["model-sha256"]


@cache
def tensors():
    return [(torch.from_numpy(x), torch.from_numpy(y)) for x, y in images()]


def stock(name):
    """Print the time of each round's end."""
    import gpu  # Workers keep the data warm only in a module that they import.
    import ray
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    client, server, build = ClientApp(), ServerApp(), getattr(own_models, name)

    def loaded(arrays):
        model = build(None, 10)
        model.load_state_dict(arrays.to_torch_state_dict())
        return model.cuda()

    @client.train()
    def train(message, context):
        model, (x, y) = loaded(message.content["arrays"]), gpu.tensors()[0]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for rows in (torch.randperm(ROWS) + ROWS * context.node_config["partition-id"]).split(
            BATCH
        ):
            optimizer.zero_grad()
            cross_entropy(model(x[rows].cuda() / 255), y[rows].cuda()).backward()
            optimizer.step()
        metrics = MetricRecord({"num-examples": ROWS})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    @server.main()
    def main(grid, context):
        @torch.no_grad()
        def evaluate(server_round, arrays):
            model, (x, y) = loaded(arrays).eval(), gpu.tensors()[1]
            guesses = torch.cat([model(part.cuda() / 255).argmax(1) for part in x.split(250)])
            accuracy = (guesses.cpu() == y).float().mean().item()
            print(f"accuracy {accuracy}, ended at {time.time()}", flush=True)

        strategy = FedAvg(0.1, 0.0, min_train_nodes=COHORT, min_available_nodes=100)
        start = ArrayRecord(build(None, 10).state_dict())
        strategy.start(grid, start, num_rounds=ROUNDS, evaluate_fn=evaluate)

    ray.init(include_dashboard=False)
    resources = {"num_cpus": 1, "num_gpus": 1 / WORKERS}
    run_simulation(server, client, 100, backend_config={"client_resources": resources})


def stock_round(name):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE), *sys.path])}
    command = [sys.executable, __file__, "--stock", name]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    ends = [float(line.split()[-1]) for line in done.stdout.splitlines() if "ended at" in line]
    if len(ends) <= ROUNDS:
        sys.exit(f"stock Flower failed:\n{done.stderr[-3000:]}")
    return median(np.diff(ends)[2:])


def plain_round(name):
    """Return a round's seconds in one process, with the data and every model on the GPU."""
    model = getattr(own_models, name)(None, 10).cuda()
    (x, y), (tests, _) = ((x.cuda(), y.cuda()) for x, y in tensors())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def one_round():
        start, states = copy.deepcopy(model.train().state_dict()), []
        for client in range(COHORT):
            model.load_state_dict(start)
            for rows in (torch.randperm(ROWS, device="cuda") + ROWS * client).split(BATCH):
                optimizer.zero_grad()
                cross_entropy(model(x[rows] / 255), y[rows]).backward()
                optimizer.step()
            states.append(copy.deepcopy(model.state_dict()))
        model.load_state_dict({key: sum(s[key] for s in states) / COHORT for key in start})
        with torch.no_grad():
            model.eval()
            torch.cat([model(part / 255).argmax(1) for part in tests.split(250)]).cpu()

    return median([seconds(one_round, 1) for _ in range(4)][1:])


def step_times(name):
    """Return the milliseconds of one client's step, for each way to take it."""
    model = getattr(own_models, name)(None, 10).cuda()
    x, y = torch.rand(BATCH, 1, 28, 28).cuda(), torch.randint(10, (BATCH,)).cuda()

    def alone(net, bfloat16=False):
        def step():
            net.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=bfloat16):
                loss = cross_entropy(net(x), y)
            loss.backward()

        return step

    weights, buffers = torch.func.stack_module_state([copy.deepcopy(model) for _ in range(COHORT)])
    batches = x.expand(COHORT, *x.shape).contiguous()

    def together():
        call = torch.vmap(lambda w, b, inputs: torch.func.functional_call(model, (w, b), inputs))
        cross_entropy(call(weights, buffers, batches).flatten(0, 1), y.repeat(COHORT)).backward()

    def recorded():
        step, graph = alone(copy.deepcopy(model)), torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            seconds(step, 3)
        with torch.cuda.graph(graph):
            step()
        return lambda: (graph.replay(), step)

    ways = {
        "plain": (alone(model), 1),
        "bfloat16": (alone(model, bfloat16=True), 1),
        f"vmap over {COHORT}": (together, COHORT),
        "CUDA graph": (recorded(), 1),
        "compiled": (alone(torch.compile(model)), 1),
        "compiled with graphs": (alone(torch.compile(model, mode="reduce-overhead")), 1),
    }
    for title, (step, clients) in ways.items():
        first, rest = (seconds(step, count) for count in (5, 50))
        yield f"{title} {rest / 50 / clients * 1e3:.2f} ms (warm-up {first:.1f} s)"


def seconds(step, count):
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main(names):
    from unbitrium_flwr.app.worker.devices import choose_device

    choose_device("cuda", deterministic=True)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name in names:
        (study, model), (alone, other) = ours(name), ours(name, workers=1)
        print(f"{name}: a round {study:.2f} s, on one worker {alone:.2f} s")
        print(f"  the same model on 1 and {WORKERS} workers: {model == other}")
        print(f"  a plain loop {plain_round(name):.2f} s")
        flower = stock_round(name)
        print(f"  stock Flower {flower:.2f} s, {flower / study:.1f} times the study's")
        print("  a step:", ", ".join(step_times(name)), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--stock"]:
        stock(sys.argv[2])
    else:
        main(sys.argv[1:] or ["lenet", "cnn", "resnet18"])
