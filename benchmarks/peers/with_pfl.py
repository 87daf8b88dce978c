"""Runs on pfl, as its guide to fast simulations advises.

Each core has a process, the data are in memory, and scoring is sharded and has large batches.
"""

import os
from itertools import chain

import torch
import workload
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch.nn.functional import cross_entropy

SCORING = NNEvalHyperParams(local_batch_size=workload.TEST_BATCH)


class Report(TrainingProcessCallback):
    def __init__(self, run):
        data = Dataset(list(run.scored))
        self.evaluation = CentralEvaluationCallback(data, SCORING, frequency=run.eval_every)

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        number = central_iteration + 1  # pfl counts from 0, and does not score its iteration 0.
        _, scores = self.evaluation.after_central_iteration(
            aggregate_metrics, model, central_iteration=number
        )
        for name, score in scores.to_simple_dict().items():
            if name.endswith("accuracy"):
                workload.report(number, score)
        return False, Metrics()


def train(run):
    net = run.lenet()
    run.initialize(net)

    @torch.no_grad()
    def metrics(images, labels):
        return {"accuracy": Weighted((net(images).argmax(1) == labels).sum().item(), len(labels))}

    net.loss, net.metrics = lambda images, labels: cross_entropy(net(images), labels), metrics
    # All clients have the same size, so they need no weights, for averaging or for scheduling.
    clients = FederatedDataset(
        lambda client: Dataset(list(run.shuffled(client))), chain(*run.cohorts).__next__
    )
    server = getattr(torch.optim, run.server)(net.parameters(), **run.server_options)
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=run.rounds,
            evaluation_frequency=run.rounds,  # of the clients' own data, which is not asked for
            train_cohort_size=len(run.cohorts[0]),
            val_cohort_size=0,
        ),
        backend=SimulatedBackend(training_data=clients, val_data=None),
        model=PyTorchModel(net, torch.optim.SGD, server),
        model_train_params=NNTrainHyperParams(
            local_learning_rate=run.lr, local_num_epochs=1, local_batch_size=run.batch_size
        ),
        model_eval_params=SCORING,
        callbacks=[Report(run)],
        send_metrics_to_platform=False,
    )


torch.set_num_threads(1)
for run in workload.runs():
    train(run)
if torch.distributed.is_initialized():
    torch.distributed.barrier()
os._exit(0)  # A normal exit aborts now and then, in the process group's threads.
