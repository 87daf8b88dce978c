"""Run and time the commands that users type."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import tomli_w

ROOT = Path(__file__).absolute().parents[1]
PEERS = ROOT / "benchmarks" / "peers"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
OWN_LENET = {"model": "own_models:lenet", "code-dir": str(ROOT / "benchmarks")}
sys.path.append(str(ROOT))

from tests.private_flower import Flower, free_port  # noqa: E402, F401


def timed(*command, **options):
    """Return a command's seconds and output."""
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, done.stdout + done.stderr


def as_in_a_plain_shell():
    """Keep later commands from inheriting a limit on threads, or from compiling modules anew."""
    for name in ("OMP_NUM_THREADS", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)


def timed_study(config, out, *options):
    """Return the seconds of `unbitrium-flwr study` for this mapping, from command to report."""
    path = out.with_suffix(".toml")
    path.write_text(tomli_w.dumps(config))
    return timed("unbitrium-flwr", "study", path, "--out", out, *options)[0]


def print_head(*titles):
    """Begin a Markdown table with a column of names and columns of figures."""
    print(f"\n| {' | '.join(titles)} |\n|---|{'--:|' * (len(titles) - 1)}", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


@contextmanager
def flwr_runs():
    """Yield a timed `flwr run`, on a SuperLink that is up already and installs nothing."""
    with tempfile.TemporaryDirectory() as folder:
        flower = Flower(Path(folder))
        flower.env |= {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", f"{Path.home()}/.cache")}

        def run(app, nodes, config):
            federation = f"num-supernodes={nodes} client-resources-num-cpus=1"
            options = ["--stream", "--federation-config", federation, "--run-config", config]
            return timed("flwr", "run", app, *options, env=flower.env)

        try:
            flower.start_superlink("--simulation", "--disable-runtime-dependency-installation")
            yield run
        finally:
            flower.close()


def printed_rounds(output):
    """Return the median seconds of a peer's rounds after the first, and its last accuracy."""
    rounds = re.findall(r"round ended at (\S+) with accuracy ([\d.]+)", output)
    if len(rounds) < 2:
        sys.exit(f"the run did not finish:\n{output}")
    times = [float(moment) for moment, _ in rounds]
    return statistics.median(b - a for a, b in pairwise(times)), float(rounds[-1][1])
