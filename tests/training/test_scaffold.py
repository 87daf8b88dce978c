"""SCAFFOLD ends at the optimum of FedAvg's objective, whatever its clients go through.

Client i's loss is curvature_i * (w - centre_i)^2 / 2, so that optimum is a weighted mean.
"""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from torch import nn
from torch.optim import SGD

from tests.strategies.harness import Nodes, record
from unbitrium_flwr import DriftStrategy
from unbitrium_flwr.strategies import Scaffold
from unbitrium_flwr.training import ScaffoldCorrection


def scalar():
    return nn.Sequential(nn.Linear(1, 1, bias=False))


class Site:
    def __init__(self, centre, curvature, size, steps):
        self.centre, self.curvature, self.size, self.steps = centre, curvature, size, steps
        self.state, self.damage = RecordDict(), lambda content: content

    def loss(self, model):
        return self.curvature * (next(model.parameters()) - self.centre).square().sum() / 2


def by_hand(site, model, correction, lr=0.05):
    for _ in range(site.steps):
        model.zero_grad()
        site.loss(model).backward()
        model[0].weight.data -= lr * model[0].weight.grad
        correction.step(lr)


def with_optimizer(make, explicit=False):
    def loop(site, model, correction):
        optimizer = make(model.parameters())
        for _ in range(site.steps):
            optimizer.zero_grad()
            site.loss(model).backward()
            if explicit:
                correction.add_to_gradients()
            optimizer.step()
            correction.step(lr=optimizer.param_groups[0]["lr"])

    return loop


def with_closure(make):
    def loop(site, model, correction):
        optimizer = make(model.parameters())

        def closure():
            optimizer.zero_grad()
            (loss := site.loss(model)).backward()
            return loss

        for step in range(site.steps):
            optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)

    return loop


def with_scaler(fused):
    def loop(site, model, correction):
        optimizer = SGD(model.parameters(), lr=0.05, fused=fused)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(site.steps + 1):
            optimizer.zero_grad()
            scaler.scale(site.loss(model) * (1 if step else torch.inf)).backward()
            scaler.step(optimizer)
            scaler.update()

    return loop


class Subclassed(SGD):
    def __init__(self, parameters):
        SGD([torch.zeros(1)])  # from now on torch runs its hooks for both classes
        super().__init__(parameters, lr=0.05)

    def step(self):
        super().step()


class Federation(Nodes):
    """Also the Grid."""

    def __init__(self, loop=by_hand, **options):
        super().__init__(0, self.answer)
        self.sites = {1: Site(1, 1, 600, 2), 2: Site(2, 3, 100, 8), 2**63: Site(9, 2, 300, 4)}
        self.loop, self.strategy = loop, Scaffold(fraction_evaluate=0.0, **options)
        self.arrays, self.round = record({"0.weight": np.zeros((1, 1), np.float32)}), 0

    def get_node_ids(self):
        return list(self.sites)

    def send_and_receive(self, messages, timeout=None):
        return [self.answer(self.sites[m.metadata.dst_node_id], m) for m in messages]

    def answer(self, site, message):
        model = scalar()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        correction = ScaffoldCorrection(model, message.content, site.state)
        self.loop(site, model, correction)
        content = {
            "arrays": ArrayRecord(model.float().state_dict()),
            "metrics": MetricRecord({"num-examples": site.size}),
            "control": correction.finish(),
        }
        return Message(site.damage(RecordDict(content)), reply_to=message)

    def run(self, rounds, keep=True):
        for _ in range(rounds):
            self.round += 1
            sent = self.strategy.configure_train(self.round, self.arrays, ConfigRecord(), self)
            replies = self.send_and_receive(sent)
            if keep:
                self.arrays = self.strategy.aggregate_train(self.round, replies)[0] or self.arrays
        return self.arrays["0.weight"].numpy().item()

    def optimum(self, without=None, within=1e-3):
        sites = [site for node, site in self.sites.items() if node != without]
        weights = [site.size * site.curvature for site in sites]
        return pytest.approx(np.average([s.centre for s in sites], weights=weights), abs=within)


PLAIN = partial(SGD, lr=0.05)


@pytest.mark.parametrize(
    ("loop", "within"),
    [
        (by_hand, 1e-3),
        (with_optimizer(partial(SGD, lr=0.015, momentum=0.9)), 1e-3),
        (with_optimizer(partial(SGD, lr=0.015, momentum=0.9, nesterov=True)), 1e-3),
        (with_optimizer(partial(torch.optim.Adam, lr=0.04)), 0.15),
        (with_closure(partial(torch.optim.LBFGS, lr=0.1, max_iter=2)), 1e-2),
    ],
    ids=["by hand", "momentum", "Nesterov", "Adam", "L-BFGS"],
)
def test_unequal_clients_reach_the_weighted_optimum(loop, within):
    federation = Federation(loop)
    assert federation.run(50) == federation.optimum(within=within)


def moved(site, model, correction):
    with_optimizer(PLAIN)(site, model.double(), correction)


@pytest.mark.parametrize(
    "loop",
    [
        with_optimizer(PLAIN),
        with_optimizer(PLAIN, explicit=True),
        with_optimizer(Subclassed),
        with_closure(PLAIN),
        with_scaler(fused=False),
        with_scaler(fused=True),
        moved,
        lambda site, model, correction: by_hand(site, model.double(), correction),
    ],
    ids=["hook", "explicit", "subclass", "closure", "scaler", "fused", "to", "to, by hand"],
)
def test_every_way_to_write_sgd_corrects_each_step_once(loop):
    assert Federation(loop).run(4) == pytest.approx(Federation(by_hand).run(4), abs=1e-5)


def test_the_wrapper_changes_nothing():
    bare, wrapped = Federation(), Federation()
    result = DriftStrategy(wrapped.strategy).start(wrapped, wrapped.arrays, num_rounds=8)
    assert result.arrays["0.weight"].numpy().item() == pytest.approx(bare.run(8))


def test_a_lost_state_is_survived_inside_the_wrapper():
    federation = Federation()

    def between_rounds(number, _):
        if number == 3:
            lose_state(federation)

    strategy = DriftStrategy(federation.strategy)
    result = strategy.start(federation, federation.arrays, 70, evaluate_fn=between_rounds)
    assert result.arrays["0.weight"].numpy().item() == federation.optimum()


def lose_state(federation):
    federation.sites[2].state = RecordDict()


def restore_a_backup(federation):
    backup = copy.deepcopy(federation.sites[2].state)
    federation.run(3)
    federation.sites[2].state = backup


def swap(federation):
    federation.sites[7] = federation.sites.pop(2**63)


def swap_while_the_old_id_lingers(federation):
    federation.sites[7] = copy.deepcopy(old := federation.sites[2**63])
    old.damage = lambda _: Error(1, "timed out")
    federation.run(2)
    del federation.sites[2**63]


def blow_up_and_go_back(federation):
    good, federation.loop = federation.arrays, partial(by_hand, lr=2.0)
    assert abs(federation.run(3)) > 1e6
    federation.arrays, federation.loop = good, by_hand
    assert federation.run(2) == federation.optimum(within=3)


def discard_and_repeat_a_round(federation):
    federation.round, federation.loop = federation.round - 1, partial(by_hand, lr=2.0)
    federation.run(1, keep=False)
    federation.loop = by_hand


def resume(federation):
    state, federation.strategy = federation.strategy.state(), Scaffold()
    federation.strategy.restore(copy.deepcopy(state))


@pytest.mark.parametrize(
    ("event", "restarts"),
    [
        (lose_state, 1),
        (restore_a_backup, 1),
        (swap, 1),
        (swap_while_the_old_id_lingers, 1),
        (blow_up_and_go_back, 1),
        (lambda federation: federation.sites.pop(2**63), 1),
        (lambda federation: federation.sites.update({8: Site(-4, 2, 900, 3)}), 0),
        (lambda federation: setattr(federation.sites[2], "size", 2000), 0),
        (discard_and_repeat_a_round, 0),
        (resume, 0),
    ],
)
def test_the_optimum_is_reached_after(event, restarts, caplog):
    federation = Federation()
    federation.run(3)
    event(federation)
    assert federation.run(70) == federation.optimum()
    assert caplog.text.count("starts its control variates again") == restarts


@pytest.mark.parametrize("seed", range(4))
def test_the_servers_variate_stays_the_weighted_mean_of_the_clients(seed):
    rng, federation = np.random.default_rng(seed), Federation(fraction_train=0.7)
    for _ in range(25):
        for site in federation.sites.values():
            site.size = int(rng.integers(1, 1000))
            site.damage = (lambda _: Error(1, "lost")) if rng.random() < 0.3 else (lambda c: c)
        federation.run(1, keep=rng.random() < 0.8)
        if rng.random() < 0.2:
            (lose_state, resume)[rng.integers(2)](federation)
    for site in federation.sites.values():
        site.damage = lambda content: content
    federation.strategy.fraction_train = 1.0
    assert federation.run(50) == federation.optimum()


def test_clients_that_keep_no_state_give_fedavg():
    federation, expected = Federation(), 0.0
    for _ in range(4):
        sites = federation.sites.values()
        ends = [
            s.centre + (expected - s.centre) * (1 - 0.05 * s.curvature) ** s.steps for s in sites
        ]
        expected = np.average(ends, weights=[site.size for site in sites])
        for site in sites:
            site.state = RecordDict()
        assert federation.run(1) == pytest.approx(expected)


def one(value, dtype=np.float32, name="0.weight"):
    return record({name: np.array(value, dtype)})


CUT_OFF = ArrayRecord({"0.weight": Array("float32", (1, 1), "numpy.ndarray", b"\x93NUMPY")})


@pytest.mark.parametrize(
    ("key", "bad", "said"),
    [
        ("arrays", one([[np.nan]]), "not finite"),
        ("arrays", one([1, 2]), "shape (2,)"),
        ("arrays", one([[1]], np.int8), "int8"),
        ("arrays", one([[1]], name="module.0.weight"), "'module.0.weight' was not sent"),
        ("arrays", CUT_OFF, "damaged"),
        ("control", one([[np.inf]]), "not finite"),
        ("control", one([1]), "shape (1,)"),
        ("control", ConfigRecord(), "ScaffoldCorrection"),
        *(("metrics", MetricRecord({"num-examples": n}), "above 0") for n in (0, -9, np.nan, [1])),
    ],
)
def test_a_bad_reply_is_left_out_as_if_it_were_lost(key, bad, said, caplog):
    results = []
    for damage in (lambda content: RecordDict({**content, key: bad}), lambda _: Error(1, "")):
        federation = Federation()
        federation.run(1)
        federation.sites[2].damage = damage
        federation.run(1)
        federation.sites[2].damage = lambda content: content
        results.append(federation.run(2))
    assert results[0] == results[1] and said in caplog.text


def test_a_node_that_only_fails_is_forgotten():
    federation = Federation()
    federation.run(1)
    federation.sites[2**63].damage = lambda _: Error(1, "out of memory")
    assert federation.run(120) == federation.optimum(without=2**63)


def test_a_state_of_version_1_goes_on_by_its_own_rule():
    federation = Federation(with_optimizer(partial(SGD, lr=0.02, momentum=0.5), explicit=True))
    sites, own, x = list(federation.sites.values()), np.array([-1.0, 4.0, -9.0]), 0.0
    for site, variate in zip(sites, own, strict=True):
        site.state["scaffold-proposed"] = one([[variate]])
        site.state["scaffold-round"] = ConfigRecord({"round": 2})
    stored = {"population": 3, "nodes": list(map(str, federation.sites)), "rounds": [2] * 3}
    state = {"scaffold-control": one([[own.mean()]]), "scaffold": ConfigRecord(stored)}
    federation.strategy.restore(RecordDict(state))
    for _ in range(3):
        c, ends = own.mean(), []
        for index, site in enumerate(sites):
            y, velocity = x, 0.0
            for _ in range(site.steps):
                velocity = 0.5 * velocity + site.curvature * (y - site.centre)
                y -= 0.02 * (velocity + c - own[index])
            own[index] += (x - y) / (0.02 * site.steps) - c
            ends.append(y)
        x = np.average(ends, weights=[site.size for site in sites])
        assert federation.run(1) == pytest.approx(x, abs=1e-5)
        resume(federation)


def first_message(model):
    arrays = ArrayRecord(model.state_dict())
    return Scaffold().configure_train(1, arrays, ConfigRecord(), Federation())[0].content


def mean_gradients(model, content, loss, optimizers):
    correction = ScaffoldCorrection(model, content, RecordDict())
    for _ in range(2):
        model.zero_grad()
        loss().backward()
        for optimizer in optimizers:
            optimizer.step()
    return {name: array.numpy().sum() for name, array in correction.finish().items()}


def test_each_kind_of_parameter_gets_its_own_mean_gradient():
    names = ("wrapped", "tied", "twin", "frozen", "unused", "float16s")
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in names})
    model["twin"].weight = model["tied"].weight
    model["frozen"].requires_grad_(False)
    model["float16s"].half()
    model["sparse"], model["norm"] = (
        nn.Embedding(3, 1, sparse=True),
        nn.BatchNorm1d(1, affine=False),
    )
    content = first_message(model)
    model["personal"], model["wrapped"] = nn.Linear(1, 1), nn.DataParallel(model["wrapped"])

    def loss():
        dense = 2 * model["wrapped"].module.weight + 3 * model["twin"].weight
        return (
            dense + 4 * model["sparse"](torch.tensor([1])) + 6e4 * model["float16s"].weight
        ).sum()

    *dense, sparse, _, _ = model.parameters()
    optimizers = [SGD(dense, lr=0.0), torch.optim.SparseAdam([sparse])]
    expected = dict(zip([*names, "sparse"], [2, 3, 0, 0, 0, 6e4, 4], strict=True))
    got = mean_gradients(model, content, loss, optimizers)
    assert got == {f"{name}.weight": value for name, value in expected.items()}


def test_a_correction_ends_with_its_round_and_leaves_other_models_alone():
    model, other = scalar(), scalar()
    content = first_message(model)
    content["control"] = one([[1.0]])
    failed, correction = (ScaffoldCorrection(model, content, RecordDict()) for _ in range(2))
    optimizer = SGD([*model.parameters(), *other.parameters()])
    optimizer.step()
    assert model[0].weight.grad.item() == 1 and other[0].weight.grad is None
    correction.finish()
    optimizer.zero_grad()
    optimizer.step()
    assert model[0].weight.grad is None and failed is not None


def test_mistakes_are_named():
    model = nn.ModuleDict({"body": scalar(), "head": scalar()})
    content = first_message(model)
    correction = ScaffoldCorrection(model, content, RecordDict())
    model["body"][0].weight.data += 1
    with pytest.raises(RuntimeError, match="add_to_gradients"):
        correction.finish()
    model["body"] = nn.ModuleDict({"inner": model["body"]})
    with pytest.raises(ValueError, match=r"body\.inner\.0\.weight.*body\.0\.weight"):
        ScaffoldCorrection(model, content, RecordDict())
    with pytest.raises(ValueError, match="the server needs Scaffold"):
        ScaffoldCorrection(model, RecordDict(), RecordDict())


@pytest.mark.parametrize("stage", ["train", "evaluate"])
def test_each_metric_is_averaged_over_the_clients_that_have_it(stage):
    federation = Federation()
    extras = [
        {"auc": np.nan, "f1": [1.0, np.nan], "ragged": [1.0], "never": np.inf},
        {"auc": 0.4, "f1": [0.0, 0.2], "ragged": [1.0, 2.0], "own": 7},
        {"auc": 0.8, "f1": [0.0, 0.6]},
    ]
    sent = federation.strategy.configure_train(1, federation.arrays, ConfigRecord(), federation)
    replies = federation.send_and_receive(sorted(sent, key=lambda m: m.metadata.dst_node_id))
    for reply, extra in zip(replies, extras, strict=True):
        reply.content["metrics"].update(extra)
    result = getattr(federation.strategy, f"aggregate_{stage}")(1, replies)
    means = dict(result[1] if stage == "train" else result)
    assert np.isnan(means.pop("never"))
    assert means.pop("ragged") == [1]
    assert means == {"auc": pytest.approx(0.7), "f1": pytest.approx([0.6, 0.5]), "own": 7}


def test_statistics_and_counters_are_plain_averages_and_a_mask_stays():
    def model(weight, variance, count):
        mask = np.array([0, -np.inf])
        return record({"w": [weight], "bn.running_var": [variance], "count": count, "mask": mask})

    strategy, federation = Scaffold(server_lr=2.0), Federation()
    sent = strategy.configure_train(1, model(0.0, 1.0, 0), ConfigRecord(), federation)
    replies = []
    for message, size in zip(sent, (1, 2, 5), strict=True):
        message.content["arrays"] = model(1.0, size / 10, 4 * size)
        message.content["metrics"] = MetricRecord({"num-examples": size})
        replies.append(Message(message.content, reply_to=message))
    result = np.hstack(strategy.aggregate_train(1, replies)[0].to_numpy_ndarrays())
    assert result == pytest.approx([2, 3 / 8, 15, 0, -np.inf])
