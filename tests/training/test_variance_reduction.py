"""SCAFFOLD and FedNova against their papers' equations, on a one-parameter model."""

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedProx

from tests.in_process import LocalGrid
from unbitrium_flwr import DriftStrategy
from unbitrium_flwr.strategies import FedNova, Scaffold, sample_repeatably, tell_partition
from unbitrium_flwr.training import ScaffoldCorrection, nova_steps

CURVATURES, OPTIMA, LR = np.array([1.0, 4.0, 2.0, 3.0]), np.array([-3.0, 5.0, 1.0, 0.0]), 0.05
WRAPPERS = pytest.mark.parametrize("wrap", [lambda strategy: strategy, DriftStrategy])


def gradient(client, weight):
    return CURVATURES[client] * (weight - OPTIMA[client])


def train(strategy, rounds, steps=(5,) * 4, sizes=(1,) * 4, lost=()):
    """Return the final weight and the cohorts. Replies of the (round, client)s in `lost` vanish."""
    app, cohorts = ClientApp(), [set() for _ in range(rounds)]
    tell_partition(app)

    @app.train()
    def _(message, context):
        client, number = (
            context.node_config["partition-id"],
            message.content["config"]["server-round"],
        )
        cohorts[number - 1].add(client)
        model = torch.nn.Linear(1, 1, bias=False).double()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        scaffold = "control" in message.content
        correction = scaffold and ScaffoldCorrection(model, message.content, context.state)
        for _ in range(steps[client]):
            model.weight.data -= LR * gradient(client, model.weight.data)
            if scaffold:
                correction.step(LR)
        metrics = {"num-examples": sizes[client], "nova-steps": nova_steps(steps[client])}
        reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord(metrics)}
        reply |= {"control": correction.finish()} if scaffold else {}
        if (number, client) in lost:
            raise TimeoutError
        return Message(RecordDict(reply), reply_to=message)

    start = ArrayRecord({"weight": Array(np.array([[2.0]]))})
    strategy = getattr(strategy, "inner", strategy), strategy
    strategy[0].fraction_evaluate = 0
    return strategy[1].start(LocalGrid(4, app), start, rounds).arrays[
        "weight"
    ].numpy().item(), cohorts


@WRAPPERS
def test_scaffold_follows_algorithm_1_through_lost_replies(wrap):
    lost = {(2, 0), (2, 1), (3, 2), (4, 3)}
    strategy = sample_repeatably(Scaffold(server_lr=0.8, fraction_train=0.75), seed=0)
    weight, cohorts = train(wrap(strategy), 8, lost=lost)

    x, c, own = 2.0, 0.0, np.zeros(4)
    for number, cohort in enumerate(cohorts, 1):
        moves, changes = [], []
        for client in (client for client in cohort if (number, client) not in lost):
            y = x
            for _ in range(5):
                y -= LR * (gradient(client, y) - own[client] + c)
            new = own[client] - c + (x - y) / (5 * LR)
            moves.append(y - x)
            changes.append(new - own[client])
            own[client] = new
        x, c = x + 0.8 * np.mean(moves), c + len(moves) / 4 * np.mean(changes)
    assert weight == pytest.approx(x, abs=1e-12)


def test_scaffold_reaches_the_optimum_that_fedavg_drifts_away_from():
    optimum = CURVATURES @ OPTIMA / CURVATURES.sum()
    assert train(Scaffold(), 50, steps=(20,) * 4)[0] == pytest.approx(optimum, abs=1e-6)
    assert abs(train(FedAvg(), 50, steps=(20,) * 4)[0] - optimum) > 0.3


@WRAPPERS
def test_fednova_follows_its_update_rule(wrap):
    steps, sizes = np.array([1, 3, 10, 6]), np.array([5, 1, 2, 2])
    moves = (OPTIMA - 2) * (1 - (1 - LR * CURVATURES) ** steps)
    shares = sizes / sizes.sum()
    expected = 2 + (shares @ steps) * (shares @ (moves / steps))
    assert train(wrap(FedNova()), 1, steps.tolist(), sizes.tolist())[0] == pytest.approx(expected)


def test_fednova_with_equal_work_is_fedavg():
    assert train(FedNova(), 3)[0] == pytest.approx(train(FedAvg(), 3)[0])


def test_fednova_averages_statistics_and_names_clients_without_steps(caplog):
    strategy, grid = FedNova(), LocalGrid(3)
    model = {"w": np.zeros(1), "bn.running_var": np.ones(1), "count": np.array(0)}
    arrays = ArrayRecord({name: Array(value) for name, value in model.items()})
    sent = strategy.configure_train(1, arrays, ConfigRecord(), grid)
    replies = []
    for message, steps in zip(sent, (1, 9, None), strict=True):
        moved = {"w": np.ones(1), "bn.running_var": np.full(1, 0.1), "count": np.array(steps or 0)}
        metrics = MetricRecord({"num-examples": 1} | ({"nova-steps": steps} if steps else {}))
        content = {"arrays": ArrayRecord({n: Array(v) for n, v in moved.items()}), "m": metrics}
        replies.append(Message(RecordDict(content), reply_to=message))
    result = strategy.aggregate_train(1, replies)[0].to_numpy_ndarrays()
    assert [array.item() for array in result] == pytest.approx([5 * (1 + 1 / 9) / 2, 0.1, 5])
    assert "'nova-steps' is missing" in caplog.text


def test_repeatable_sampling_picks_the_same_partitions_whatever_the_node_ids():
    def cohorts(seed):
        strategy = sample_repeatably(FedProx(fraction_train=0.5, proximal_mu=0.1), seed)
        return train(DriftStrategy(strategy), 12)[1]

    assert cohorts(0) == cohorts(0) != cohorts(1)
    assert {len(cohort) for cohort in cohorts(0)} == {2}
    assert set.union(*cohorts(0)) == {0, 1, 2, 3}


def test_repeatable_sampling_says_what_the_client_app_lacks():
    strategy = sample_repeatably(FedAvg(), 0)
    with pytest.raises(RuntimeError, match=r"tell_partition\(app\)"):
        strategy.configure_train(1, ArrayRecord(), ConfigRecord(), LocalGrid(2, ClientApp()))
