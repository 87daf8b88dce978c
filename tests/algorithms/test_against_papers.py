"""Each algorithm, through a whole run, against its paper's equations on one vector in float64."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from tests.in_process import run_app
from unbitrium_flwr.algorithms import TITLES
from unbitrium_flwr.training import Task
from unbitrium_flwr.training.data import Dataset

ROUNDS, EPOCHS, LR, BATCH = 4, 2, 0.2, 1000
SIZES = [10, 20, 30, 40]
INPUTS = torch.from_numpy(np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32))
LABELS = INPUTS.argmax(1)
# Sorted by label, so that clients differ and some lack a class.
OWNERS = np.repeat(range(4), SIZES)[LABELS.argsort(stable=True).argsort()]
SHAPES = {"0.weight": (4, 3), "0.bias": (4,), "2.weight": (3, 4), "2.bias": (3,)}
START = torch.from_numpy(np.random.default_rng(1).normal(0, 0.5, 31).astype(np.float32))


def data(data_dir):
    return Dataset.of((INPUTS, LABELS), (INPUTS, LABELS), train_clients=OWNERS)


def model(shape, classes):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
    nn.utils.vector_to_parameters(START.clone(), net.parameters())
    return net


def features(w, k):
    return torch.tanh(INPUTS[k == OWNERS].double() @ w[:12].view(4, 3).T + w[12:16])


def loss(w, k, margins=0):
    logits = features(w, k) @ w[16:28].view(3, 4).T + w[28:]
    return functional.cross_entropy(logits - margins, LABELS[k == OWNERS])


def gradient(objective, w):
    w = w.clone().requires_grad_()
    return torch.autograd.grad(objective(w), w)[0]


def descend(objective, w):
    for _ in range(EPOCHS):
        w = w - LR * gradient(objective, w)
    return w


def plain(w, k):
    return descend(lambda v: loss(v, k), w)


def mean(by_client):
    return sum(SIZES[k] * v for k, v in by_client.items()) / sum(SIZES[k] for k in by_client)


def cohorts():
    for number in range(1, ROUNDS + 1):
        yield sorted(np.random.default_rng([0, 1, number]).choice(4, 3, replace=False).tolist())


def averaging(local):
    def run(w, **options):
        for cohort in cohorts():
            w = mean({k: local(w, k, **options) for k in cohort})
        return w

    return run


def proximal(w, k, mu=0.5):
    return descend(lambda v: loss(v, k) + mu / 2 * (v - w).square().sum(), w)


def sharpness_aware(w, k, rho):
    for _ in range(EPOCHS):
        g = gradient(lambda v: loss(v, k), w)
        w = w - LR * gradient(lambda v: loss(v, k), w + rho * g / g.norm())
    return w


def calibrated(w, k, tau):
    counts = LABELS[k == OWNERS].bincount(minlength=3).double()
    return descend(lambda v: loss(v, k, tau * counts**-0.25), w)


def fedavgm(w, server_momentum, server_learning_rate):
    v = 0
    for cohort in cohorts():
        v = server_momentum * v + w - mean({k: plain(w, k) for k in cohort})
        w = w - server_learning_rate * v
    return w


def adaptive(second_moment, debiased=False):
    def run(w, eta, tau, beta_1=0.0, beta_2=0.0):
        m = v = torch.zeros_like(w)
        for number, cohort in enumerate(cohorts(), 1):
            delta = mean({k: plain(w, k) for k in cohort}) - w
            m, v = beta_1 * m + (1 - beta_1) * delta, second_moment(v, delta**2, beta_2)
            # Flower's FedAdam adds Adam's bias correction, counted from 2.
            t = number + 1
            rate = eta * (1 - beta_2**t) ** 0.5 / (1 - beta_1**t) if debiased else eta
            w = w + rate * m / (v.sqrt() + tau)
        return w

    return run


def scaffold(w, server_lr):
    own, c = {}, 0
    for cohort in cohorts():
        ends = {}
        for k in cohort:
            shift = c - own.get(k, torch.zeros_like(w))
            ends[k] = descend(lambda v, k=k, shift=shift: loss(v, k) + shift @ v, w)
            own[k] = (w - ends[k]) / (EPOCHS * LR) - shift
        w, c = w + server_lr * (mean(ends) - w), mean(own) * len(own) / 4
    return w


def feddyn(w, alpha):
    g, h = dict.fromkeys(range(4), torch.zeros_like(w)), 0
    for cohort in cohorts():
        ends = {}
        for k in cohort:
            ends[k] = descend(
                lambda v, k=k, w=w: loss(v, k) - g[k] @ v + alpha / 2 * (v - w).square().sum(), w
            )
            g[k] = g[k] - alpha * (ends[k] - w)
        h = h - alpha / 4 * sum(end - w for end in ends.values())
        w = sum(ends.values()) / 3 - h / alpha
    return w


def fedacg(w, server_momentum, beta):
    m = 0
    for cohort in cohorts():
        ahead = w + server_momentum * m
        m = server_momentum * m + mean({k: proximal(ahead, k, beta) - ahead for k in cohort})
        w = w + m
    return w


def moon(w, mu, temperature):
    previous = {}
    for cohort in cohorts():
        for k in cohort:
            others = (w, previous.get(k, w))

            def objective(v, k=k, others=others):
                near, far = (
                    (
                        functional.cosine_similarity(features(v, k), features(u, k)) / temperature
                    ).exp()
                    for u in others
                )
                return loss(v, k) - mu * (near / (near + far)).log().mean()

            previous[k] = descend(objective, w)
        w = mean({k: previous[k] for k in cohort})
    return w


ADAM = {"eta": 0.05, "tau": 0.01, "beta_1": 0.8, "beta_2": 0.9}
PAPERS = {
    "fedavg": (averaging(plain), {}),
    "fedprox": (averaging(proximal), {}),
    "scaffold": (scaffold, {"server_lr": 1.5}),
    "fedavgm": (fedavgm, {"server_momentum": 0.7, "server_learning_rate": 0.8}),
    "fedadam": (adaptive(lambda v, d, b: b * v + (1 - b) * d, debiased=True), ADAM),
    "fedyogi": (adaptive(lambda v, d, b: v - (1 - b) * d * (v - d).sign()), ADAM),
    "fedadagrad": (adaptive(lambda v, d, b: v + d), {"eta": 0.05, "tau": 0.01}),
    "feddyn": (feddyn, {"alpha": 0.3}),
    "fedacg": (fedacg, {"server_momentum": 0.6, "beta": 0.4}),
    "moon": (moon, {"mu": 2.0, "temperature": 0.4}),
    "fedsam": (averaging(sharpness_aware), {"rho": 0.3}),
    "fedlc": (averaging(calibrated), {"tau": 0.7}),
}


def trained(folder, **settings):
    common = {
        "dataset": f"{__name__}:data",
        "model": f"{__name__}:model",
        "partitioner": "natural",
        "num_clients": 0,
        "fraction_train": 0.75,
        "num_server_rounds": ROUNDS,
        "local_epochs": EPOCHS,
        "batch_size": BATCH,
        "lr": LR,
    }
    weights = load_file(run_app(folder, **common | settings).model_file)
    return torch.cat([weights[name].flatten() for name in SHAPES]).double()


@pytest.mark.parametrize("name", PAPERS)
def test_a_run_follows_the_paper(tmp_path, name):
    paper, options = PAPERS[name]
    mu = {"proximal_mu": 0.5} if name == "fedprox" else {}
    expected = paper(START.double(), **options)
    actual = trained(tmp_path, strategy=name, options=options, **mu)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
    assert name == "fedavg" or (expected - PAPERS["fedavg"][0](START.double())).norm() > 0.005


def level(shape, classes):
    """Its output is its only weight, which starts at 1."""

    class Level(nn.Module):
        def __init__(self):
            super().__init__()
            self.height = nn.Parameter(torch.ones(1))

        def forward(self, inputs):
            return self.height

    return Level()


class Bowl(Task):
    def loss(self, outputs, labels):
        return outputs.square().sum() / 2


def test_fednova_averages_updates_per_step(tmp_path):
    """Clients take 1 to 4 steps, each of which halves the weight; the mean is 3 steps."""
    store = run_app(
        tmp_path,
        strategy="fednova",
        dataset=f"{__name__}:data",
        model=f"{__name__}:level",
        task=f"{__name__}:Bowl",
        **{"partitioner": "natural", "num_clients": 0, "fraction_train": 1.0},
        **{"num_server_rounds": 1, "local_epochs": 1, "batch_size": 10, "lr": 0.5},
    )
    per_step = 0.1 * 0.5 / 1 + 0.2 * 0.75 / 2 + 0.3 * 0.875 / 3 + 0.4 * 0.9375 / 4
    assert load_file(store.model_file)["height"].item() == pytest.approx(1 - 3 * per_step)


def test_every_algorithm_is_checked():
    assert {*PAPERS, "fednova"} == set(TITLES)
