"""One FedAvg run on BlazeFL's thread pool. Usage: python with_blazefl.py DATA.npz SEED"""

import os

import torch
import workload
from blazefl.contrib import FedAvgBaseServerHandler, FedAvgThreadPoolClientTrainer

seed, clients, test = workload.load()
cores = os.cpu_count()


class Models:
    def select_model(self, model_name):
        return workload.lenet()


class Batches(list):
    """Slices of tensors, which are faster than a DataLoader."""

    def __init__(self, images, labels, size):
        super().__init__(zip(images.split(size), labels.split(size), strict=True))
        self.dataset = labels


class Data:
    def get_dataloader(self, type_, cid, batch_size, generator):
        if cid is None:
            return Batches(*test, workload.TEST_BATCH)
        images, labels = clients[cid]
        order = torch.randperm(len(labels), generator=generator)
        return Batches(images[order], labels[order], batch_size)


shared = {"model_selector": Models(), "model_name": "lenet", "dataset": Data(), "device": "cpu"}
shared |= {"num_clients": len(clients), "batch_size": workload.BATCH, "seed": seed}
server = FedAvgBaseServerHandler(
    global_round=workload.ROUNDS, sample_ratio=workload.COHORT / len(clients), **shared
)
trainer = FedAvgThreadPoolClientTrainer(epochs=1, lr=workload.LR, num_parallels=cores, **shared)
trainer.progress_fn = list
while not server.is_stopped():
    torch.set_num_threads(1)
    trainer.local_process(server.downlink_package(), server.sample_clients())
    for package in trainer.uplink_package():
        server.load(package)
    torch.set_num_threads(cores)
    workload.report(server.get_summary()["server_acc"])
