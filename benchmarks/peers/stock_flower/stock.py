"""The stock baseline: PIL transforms, a DataLoader, and the proximal term in the loss."""

import time
from functools import cache

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg, FedProx
from flwr_datasets import FederatedDataset
from flwr_datasets.partitioner import IidPartitioner
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms import ToTensor

client = ClientApp()
server = ServerApp()


def lenet(arrays=None):
    layers = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    layers += [nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    net = nn.Sequential(*layers)
    if arrays is not None:
        net.load_state_dict(arrays.to_torch_state_dict())
    return net


@cache
def federated(folder):
    return FederatedDataset(dataset=folder, partitioners={"train": IidPartitioner(100)})


def batches(split, size, shuffle):
    def to_tensors(rows):
        return rows | {"image": list(map(ToTensor(), rows["image"]))}

    return DataLoader(split.with_transform(to_tensors), size, shuffle=shuffle)


@client.train()
def train(message, context):
    net, mu = lenet(message.content["arrays"]), message.content["config"].get("proximal-mu", 0)
    start = [parameter.detach().clone() for parameter in net.parameters()]
    own = federated(context.run_config["data"]).load_partition(context.node_config["partition-id"])
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    for batch in batches(own, 32, shuffle=True):
        loss = nn.functional.cross_entropy(net(batch["image"]), batch["label"])
        if mu:
            pairs = zip(net.parameters(), start, strict=True)
            loss = loss + mu / 2 * sum((now - then).square().sum() for now, then in pairs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(own)})
    content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    config = context.run_config
    torch.manual_seed(config["seed"])
    test = federated(config["data"]).load_split("test")

    @torch.no_grad()
    def evaluate(server_round, arrays):
        net, loader = lenet(arrays), batches(test, 128, shuffle=False)
        correct = sum((net(b["image"]).argmax(1) == b["label"]).sum().item() for b in loader)
        if server_round:
            print(f"round ended at {time.time()} with accuracy {correct / len(test)}", flush=True)

    sampling = {"fraction_train": 0.1, "fraction_evaluate": 0.0, "min_available_nodes": 100}
    sampling["min_train_nodes"] = 10
    strategy = FedProx(proximal_mu=config["mu"], **sampling) if config["mu"] else FedAvg(**sampling)
    strategy.start(grid, ArrayRecord(lenet().state_dict()), config["rounds"], evaluate_fn=evaluate)
