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

ROOT = Path(__file__).absolute().parents[1]
PEERS = ROOT / "benchmarks" / "peers"
sys.path.append(str(ROOT))

from tests.private_flower import Flower  # noqa: E402


def timed(*command, **options):
    """Return a command's seconds and output."""
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, done.stdout + done.stderr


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
