"""FedAvg runs on BlazeFL's thread pool, which its README recommends on free-threaded Python."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import torch
import workload
from blazefl.contrib import FedAvgBaseServerHandler, FedAvgThreadPoolClientTrainer

CORES = os.process_cpu_count()


class Batches(list):
    """Slices of tensors, which are faster than a DataLoader."""

    def __init__(self, images, labels, size):
        super().__init__(zip(images.split(size), labels.split(size), strict=True))
        self.dataset = labels


class Parts:
    """BlazeFL's model selector and partitioned data set."""

    def __init__(self, run):
        self.run = run

    def select_model(self, model_name):
        return self.run.lenet()

    def get_dataloader(self, type_, cid, batch_size, generator):
        return Batches(*self.run.shuffled(cid, generator), batch_size)


def score(server, images, labels):
    """BlazeFL's own scoring, with a part of the rows on each core."""

    def accuracy(images, labels):
        return server.evaluate(server.model, Batches(images, labels, workload.TEST_BATCH), "cpu")[1]

    with ThreadPoolExecutor(CORES, initializer=torch.set_num_threads, initargs=[1]) as threads:
        parts = labels.chunk(CORES)
        return fmean(threads.map(accuracy, images.chunk(CORES), parts), list(map(len, parts)))


def train(run):
    parts, clients = Parts(run), len(run.rows)
    shared = {"model_selector": parts, "model_name": "lenet", "dataset": parts, "device": "cpu"}
    shared |= {"num_clients": clients, "batch_size": run.batch_size, "seed": run.seed}
    share = len(run.cohorts[0]) / clients
    server = FedAvgBaseServerHandler(global_round=run.rounds, sample_ratio=share, **shared)
    run.initialize(server.model)
    trainer = FedAvgThreadPoolClientTrainer(epochs=1, lr=run.lr, num_parallels=CORES, **shared)
    trainer.progress_fn = list
    for number, cohort in enumerate(run.cohorts, 1):
        trainer.local_process(server.downlink_package(), cohort)
        for package in trainer.uplink_package():
            server.load(package)
        if number % run.eval_every == 0:
            workload.report(number, score(server, *run.scored))


if sys._is_gil_enabled():
    sys.exit("BlazeFL would be slowed down by the GIL: use a free-threaded Python")
torch.set_num_threads(1)
for run in workload.runs():
    train(run)
