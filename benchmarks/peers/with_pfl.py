"""One FedAvg run on pfl. Usage: torchrun --nproc-per-node N with_pfl.py DATA.npz SEED"""

import os

import torch
import workload
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.callback.central_evaluation import CentralEvaluationCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch.nn.functional import cross_entropy

seed, clients, test = workload.load()
net = workload.lenet()
net.loss = lambda images, labels: cross_entropy(net(images), labels.long())


@torch.no_grad()
def metrics(images, labels):
    return {"accuracy": Weighted((net(images).argmax(1) == labels).sum().item(), len(labels))}


def client_data(client):
    order = torch.randperm(len(clients[client][1]))
    return Dataset([tensor[order] for tensor in clients[client]])


class Report(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        # pfl skips the evaluation after its iteration 0.
        _, scores = evaluation.after_central_iteration(
            aggregate_metrics, model, central_iteration=central_iteration + 1
        )
        if os.environ["RANK"] == "0":
            workload.report(next(iter(scores.to_simple_dict().values())))
        return False, Metrics()


net.metrics = metrics
scoring = NNEvalHyperParams(local_batch_size=workload.TEST_BATCH)
evaluation = CentralEvaluationCallback(Dataset(list(test)), scoring)
sampler = get_user_sampler("random", list(range(len(clients))))
FederatedAveraging().run(
    algorithm_params=NNAlgorithmParams(
        central_num_iterations=workload.ROUNDS,
        evaluation_frequency=workload.ROUNDS,  # of the clients' own data, which is not asked for
        train_cohort_size=workload.COHORT,
        val_cohort_size=0,
    ),
    backend=SimulatedBackend(training_data=FederatedDataset(client_data, sampler), val_data=None),
    model=PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1.0)),
    model_train_params=NNTrainHyperParams(
        local_learning_rate=workload.LR, local_num_epochs=1, local_batch_size=workload.BATCH
    ),
    model_eval_params=scoring,
    callbacks=[Report()],
    send_metrics_to_platform=False,
)
torch.distributed.barrier()
os._exit(0)  # A normal exit aborts now and then, in the process group's threads.
