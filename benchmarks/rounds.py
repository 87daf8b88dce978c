"""Time a round of one run against its kernels alone, for models in plain torch. About 4 minutes.

The kernels are a bare loop over batches that are ready, on all cores at once: as the model is
written, and with this package's convolutions. CPU time holds on a busy machine too.
The large models get few rows, which makes the share of what is no kernel larger than in real use.

Usage: python benchmarks/rounds.py --data-dir DIR [--bfloat16] [--compile] [WORKLOAD ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import own_models
import psutil
import tomli_w
import torch
from commands import ROOT

from unbitrium_flwr.training.local.loop import prepare_process
from unbitrium_flwr.training.models import build_model
from unbitrium_flwr.training.models.calling import call_model
from unbitrium_flwr.training.models.reusable import ReusableModel

CORES, BATCH, TEST_BATCH = os.cpu_count(), 32, 250
LORA = ROOT / "examples" / "lora"
FASHION = {"dataset": "fashion-mnist", "num-clients": 100, "lr": 0.01}
FEW_TESTS = FASHION | {"dataset": "own_models:fashion_with_128_test_images", "num-clients": 375}
TOKENS = {"dataset": "own_models:tokens", "num-clients": 20, "optimizer": "adamw"}
# Settings, clients a round, rows a client, test rows, and rounds to time.
WORKLOADS = {
    "lenet": (FASHION, 10, 600, 10_000, 20),
    "cnn": (FASHION, 10, 600, 10_000, 4),
    "resnet18": (FEW_TESTS, CORES, 160, 128, 2),
    "lora": (TOKENS, CORES, 160, 128, 2),
}


def model_path(name):
    return "news:build" if name == "lora" else f"own_models:{name}"


def kernels(name, fast, bfloat16=False, compiled=False):
    """Return the wall and CPU seconds of all of a round's steps and scoring, on one core."""
    prepare_process()
    settings, cohort, rows, test_rows, _ = WORKLOADS[name]
    model = build_model(model_path(name), None, 4 if name == "lora" else 10, str(LORA))

    def batch(size):
        if name != "lora":
            return torch.rand(size, 1, 28, 28)
        return {key: torch.from_numpy(v[:size]) for key, v in own_models.tokens(None)[0][0].items()}

    if fast:
        ReusableModel(model).speed_up(batch(3), nullcontext)
    if compiled:
        model.compile()
    kind = torch.optim.AdamW if "optimizer" in settings else torch.optim.SGD
    optimizer = kind([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    scored = min(TEST_BATCH, test_rows)
    inputs, tests, labels = batch(BATCH), batch(scored), torch.randint(4, (BATCH,))

    def step():
        optimizer.zero_grad()
        outputs = call_model(model, inputs, bfloat16=bfloat16)
        torch.nn.functional.cross_entropy(outputs, labels).backward()
        optimizer.step()

    model.train()
    training = typical(step) * cohort * rows / BATCH
    model.eval()
    scoring = typical(torch.no_grad()(lambda: call_model(model, tests, bfloat16=bfloat16)))
    return training + scoring * test_rows / scored


def typical(call):
    call()
    times, deadline = [], time.perf_counter() + 1.5
    while len(times) < 2 or time.perf_counter() < deadline:
        start = np.array([time.perf_counter(), time.process_time()])
        call()
        times.append([time.perf_counter(), time.process_time()] - start)
    return np.median(times, axis=0)


def our_round(name, data_dir, **changes):
    """Return the wall and CPU seconds of a round, over all of the study's processes."""
    settings, cohort, _, _, rounds = WORKLOADS[name]
    config = settings | {
        "model": model_path(name),
        "code-dir": str(ROOT / "benchmarks"),
        "data-dir": data_dir,
        "mixture": "dirichlet:100",
        "fraction-train": cohort / settings["num-clients"],
        "num-server-rounds": rounds + 3,
        "local-epochs": 1,
        "batch-size": BATCH,
        "device": "cpu",
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "study.toml").write_text(tomli_w.dumps(config | changes))
        study = psutil.Popen(
            ["unbitrium-flwr", "study", "study.toml", "--out", "out"],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{LORA}"},
            stdout=subprocess.DEVNULL,
        )
        first, last = (clocks_after(study, Path(folder), number) for number in (1, 1 + rounds))
        study.terminate()
        study.wait()
    return (last - first) / rounds


def clocks_after(study, folder, number):
    while sum(len(f.read_text().splitlines()) for f in folder.glob("*/*/*/rounds.jsonl")) <= number:
        if study.poll() is not None:
            sys.exit("the study failed")
        time.sleep(0.02)
    now, cpu = time.perf_counter(), 0
    for process in (study, *study.children(recursive=True)):
        with suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:2])
    return np.array([now, cpu])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", required=True)
    parser.add_argument("workloads", nargs="*", default=["cnn", "resnet18", "lora"])
    parser.add_argument("--bfloat16", action="store_true", help="also time that precision")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    arguments = parser.parse_args()
    variants = {"As written": (False,), "Kernels": (True,)}
    variants |= {"bfloat16": (True, True)} if arguments.bfloat16 else {}
    variants |= {"Compiled": (False, False, True)} if arguments.compile else {}
    print(f"| Seconds, wall (CPU) | {' | '.join(variants)} | A round | Round / kernels |")
    print("|---|" + "--:|" * (len(variants) + 2))
    for name in arguments.workloads:
        times = {}
        for title, variant in variants.items():
            if name == "lora" and title == "Kernels":  # It has no convolutions.
                times[title] = times["As written"]
                continue
            with ProcessPoolExecutor(CORES) as pool:
                cores = [pool.submit(kernels, name, *variant) for _ in range(CORES)]
                times[title] = np.mean([core.result() for core in cores], axis=0) / [CORES, 1]
        ours = our_round(name, arguments.data_dir)
        cells = [f"{w:.2f} ({c:.2f})" for w, c in (*times.values(), ours, ours / times["Kernels"])]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
