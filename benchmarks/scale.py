"""Time and memory with 100 clients a round out of ever more, here and on Flower's SuperNodes.

Usage: python benchmarks/scale.py
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import tomli_w
from commands import PEERS, flwr_runs, printed_rounds

from unbitrium_flwr.results.manifest import Manifest

SIZES = {100: 50, 1000: 50, 10_000: 500}  # clients -> rounds


def memory(process):
    """Return the megabytes of a process and all below it, counting shared pages once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total / 1e6


def study(folder, clients, rounds):
    """Return the median seconds of a round, and the memory by round."""
    config = {"num-clients": clients, "fraction-train": 100 / clients, "num-server-rounds": rounds}
    config |= {"model": "logistic", "client-sizes": 32, "with-replacement": True}
    path, out = folder / f"{clients}.toml", folder / str(clients)
    path.write_text(tomli_w.dumps(config))
    process = psutil.Popen(
        ["unbitrium-flwr", "study", path, "--out", out], stdout=subprocess.DEVNULL
    )
    used, goals = {}, list(range(25, rounds, 90))
    while process.poll() is None:
        done = sum(file.read_text().count("\n") - 1 for file in out.glob("runs/*/rounds.jsonl"))
        if goals and done >= goals[0]:
            used[done], goals = memory(process), goals[1:]
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"the study failed:\n{(out / 'flower.log').read_text()}")
    stored = Manifest.read(out).runs[0].store(out).rounds()
    return median(row["seconds"] for row in stored[1:]), used


def main():
    print("| Clients | A round (s) | Memory (MB) by round |\n|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        for clients, rounds in SIZES.items():
            seconds, used = study(Path(folder), clients, rounds)
            by_round = ", ".join(f"{done}: {megabytes:.0f}" for done, megabytes in used.items())
            print(f"| {clients:,} | {seconds:.3f} | {by_round} |", flush=True)
    print("\n| SuperNodes | An empty round (s) | Whole run (s) |\n|--:|--:|--:|")
    with flwr_runs() as flwr_run:
        for nodes in SIZES:
            seconds, output = flwr_run(PEERS / "idle_flower", nodes, f"nodes={nodes}")
            print(f"| {nodes:,} | {printed_rounds(output)[0]:.2f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
