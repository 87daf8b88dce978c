"""Repeat a study's runs on BlazeFL and on pfl.

BlazeFL 3.0 is at its best on free-threaded Python 3.14, and pfl 0.6 needs a Python below 3.13, so
each has an interpreter of its own. docs/benchmarks.md says how to install them.
"""

import argparse
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import own_models
from commands import CORES, PEERS, free_port, timed
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedAvg
from torch.nn.utils import parameters_to_vector

from unbitrium_flwr.app.checks.in_process import borrowed_process
from unbitrium_flwr.app.clients import split_among_clients
from unbitrium_flwr.app.job import Stream, random_stream
from unbitrium_flwr.app.runs.federation import Federation
from unbitrium_flwr.app.settings import RunSettings
from unbitrium_flwr.strategies.flower.sampling import configure_cohort
from unbitrium_flwr.study.config import read_study
from unbitrium_flwr.training.data import load_dataset
from unbitrium_flwr.training.seeding import seeded

_PEERS = ("BlazeFL", "pfl")


@dataclass
class PeerResult:
    """A command's seconds, and each run's (seconds since its start, accuracy) by round."""

    seconds: float
    start_up: float
    runs: list[dict[int, tuple[float, float]]]


def peer_arguments(description):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--data-dir", required=True, help="a folder with Fashion-MNIST")
    for peer in _PEERS:
        parser.add_argument(
            f"--{peer.lower()}", help=f"a Python that has {peer}, or it is left out"
        )
    return parser


class Peers:
    """Gives the peers decoded arrays, and the study's clients, cohorts and first weights."""

    def __init__(self, config, folder, arguments):
        runs = read_study(config, arguments.data_dir).runs
        self.settings = [RunSettings.parse(run.settings) for run in runs]
        self.names = [peer for peer in _PEERS if getattr(arguments, peer.lower())]
        self._arguments, self._inputs = arguments, folder / "inputs.npz"
        data = load_dataset("fashion-mnist", arguments.data_dir)
        arrays = {"images": data.train_inputs, "labels": data.train_labels}
        arrays |= {"test-images": data.test_inputs, "test-labels": data.test_labels}
        for seed, settings in {settings.seed: settings for settings in self.settings}.items():
            arrays |= {f"{name}-{seed}": array for name, array in _drawn(data, settings).items()}
        np.savez(self._inputs, **arrays)

    def run(self, peer, runs, processes=CORES):
        """Make all `runs` in one command. Each holds arguments of `workload.Run`."""
        script = PEERS / f"with_{peer.lower()}.py"
        command = getattr(self._arguments, peer.lower()), script, self._inputs, json.dumps(runs)
        environments = [{}]
        if peer == "pfl" and processes > 1:
            addresses = ",".join(f"127.0.0.1:{free_port()}" for _ in range(processes))
            environments = [
                {"PFL_WORKER_ADDRESSES": addresses, "PFL_WORKER_RANK": str(rank)}
                for rank in range(processes)
            ]

        def start(environment):
            return timed(*command, env=os.environ | {"OMP_NUM_THREADS": "1"} | environment)

        began = time.time()
        with ThreadPoolExecutor(len(environments)) as threads:
            (seconds, output), *_ = threads.map(start, environments)
        scores = [json.loads(line) for line in re.findall(r"^scored (.*)", output, re.MULTILINE)]
        found = []
        for number, moment, accuracy in scores:
            if number == 0:
                found.append({})
                run_began = moment
            else:
                found[-1][number] = moment - run_began, accuracy
        return PeerResult(seconds, scores[0][1] - began, found)

    def warm_up(self):
        """Fill the file cache, and let each interpreter compile its modules."""
        for peer in self.names:
            self.run(peer, [as_peer_run(self.settings[0], rounds=1)], processes=1)


def as_peer_run(settings, **changes):
    run = {name: getattr(settings, name) for name in ("seed", "lr", "batch_size", "eval_every")}
    return run | {"rounds": settings.num_server_rounds} | changes


def _drawn(data, settings):
    federation = Federation.of(split_among_clients(data, settings), settings)
    grid = SimpleNamespace(get_node_ids=lambda: range(len(federation.rows)))
    draw = {"size": federation.cohort_size, "seed": settings.seed}
    with borrowed_process():
        rounds = [
            configure_cohort(FedAvg(), number + 1, ArrayRecord(), ConfigRecord(), grid, **draw)
            for number in range(settings.num_server_rounds)
        ]
    with seeded(random_stream(settings.seed, Stream.WEIGHTS)):
        net = own_models.lenet(data.input_shape, data.num_outputs)
    return {
        "rows": np.stack(federation.rows),
        "validation": federation.validation,
        "cohorts": [[message.metadata.dst_node_id for message in sent] for sent in rounds],
        "weights": parameters_to_vector(net.parameters()).detach().numpy(),
    }
