"""The client helpers beside what else touches an optimizer's step: Opacus and schedulers."""

from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import RecordDict
from opacus import PrivacyEngine
from torch import nn
from torch.optim import SGD
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, TensorDataset

from tests.training.test_scaffold import first_message, one
from unbitrium_flwr.training import LocalSettings, ProximalTerm, ScaffoldCorrection

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")

TARGETS = np.array([0.5, 1.0, 3.0, 9.0])


def scalar():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.zeros_(model[0].weight)
    return model


def private(model, mode):
    """Return the model, optimizer and loss of DP-SGD at rate 0.1, clipped at 2, without noise."""
    model, optimizer, *loss, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=SGD(model.parameters(), lr=0.1),
        criterion=nn.MSELoss(),
        data_loader=DataLoader(TensorDataset(torch.ones(4)), batch_size=4),
        noise_multiplier=0.0,
        max_grad_norm=2.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion, targets = loss[0] if loss else nn.MSELoss(), torch.tensor(TARGETS).float()
    inputs = torch.ones(4, 1)
    return model, optimizer, lambda rows: criterion(model(inputs[rows])[:, 0], targets[rows])


def clipped_gradient(weight):
    return np.clip(2 * (weight - TARGETS), -2, 2).mean()


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
@pytest.mark.parametrize("pieces", [[slice(4)], [slice(2), slice(2, 4)]], ids=["whole", "halves"])
@pytest.mark.parametrize("made_first", [False, True])
def test_the_proximal_term_is_added_after_opacus_has_clipped(mode, pieces, made_first):
    plain = scalar()
    proximal = ProximalTerm(plain, 5.0)
    model, optimizer, loss = private(plain, mode)
    if not made_first:
        proximal = LocalSettings(0.1, 1, 5.0).apply(model, optimizer)
    expected = 0.0
    for _ in range(6):
        for rows in pieces:
            optimizer.signal_skip_step(rows is not pieces[-1])  # as BatchMemoryManager does
            optimizer.zero_grad()
            loss(rows).backward()
            proximal.add_to_gradients()
            optimizer.step()
        expected -= 0.1 * (clipped_gradient(expected) + 5 * expected)
        assert plain[0].weight.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("explicit", [False, True])
def test_scaffold_sees_only_the_private_gradient(explicit):
    plain = scalar()
    content = first_message(plain)
    content["control"] = one([[3.0]])
    model, optimizer, loss = private(plain, "hooks")
    correction, expected, gradients = ScaffoldCorrection(model, content, RecordDict()), 0.0, []
    for _ in range(3):
        for rows in (slice(2), slice(2, 4)):
            optimizer.signal_skip_step(rows.stop == 2)
            optimizer.zero_grad()
            loss(rows).backward()
            if explicit:
                correction.add_to_gradients()
            optimizer.step()
        gradients.append(clipped_gradient(expected))
        expected -= 0.1 * (gradients[-1] + 3)
    assert plain[0].weight.item() == pytest.approx(expected, abs=1e-5)
    assert correction.finish()["0.weight"].numpy() == pytest.approx(np.mean(gradients), abs=1e-5)


def test_the_proximal_term_follows_a_model_that_is_converted():
    model = scalar()
    proximal = ProximalTerm(model, 2.0)
    nn.init.constant_(model.half()[0].weight, 3.0)
    proximal.add_to_gradients()
    assert model[0].weight.grad.item() == 6


def warm_then_cosine(optimizer):
    parts = schedulers.LinearLR(optimizer, 0.1, 1, 3), schedulers.CosineAnnealingLR(optimizer, 5)
    return schedulers.SequentialLR(optimizer, parts, [3])


def one_cycle(optimizer):
    peaks = [group["lr"] for group in optimizer.param_groups]
    return schedulers.OneCycleLR(optimizer, peaks, total_steps=10, cycle_momentum=False)


def movements(lr, make_scheduler, sent=(), scheduler_first=True):
    """Return where a gradient of 1 takes two groups' weights, step by step."""
    model = nn.ParameterList([torch.zeros(1), torch.zeros(1)]).double()
    optimizer = SGD([{"params": model[0], "lr": lr / 2}, {"params": model[1], "lr": lr}])
    scheduler = make_scheduler(optimizer) if scheduler_first else None
    for rate in sent:
        LocalSettings(rate, 1, 0.0).apply(model, optimizer)
    scheduler, places = scheduler or make_scheduler(optimizer), []
    for _ in range(8):
        optimizer.zero_grad()
        sum(model).backward()
        optimizer.step()
        scheduler.step()
        places += [weight.item() for weight in model]
    return places


@pytest.mark.parametrize("scheduler_first", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        partial(schedulers.LambdaLR, lr_lambda=lambda step: step / 4),
        partial(schedulers.StepLR, step_size=2),
        partial(schedulers.CosineAnnealingWarmRestarts, T_0=3),
        warm_then_cosine,
        one_cycle,
    ],
)
def test_a_schedule_runs_as_if_it_had_been_made_with_the_rate_sent(make, scheduler_first):
    got = movements(0.1, make, [0.5, 0.025], scheduler_first)
    assert got == pytest.approx(movements(0.025, make), abs=1e-12)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("mu", [0.0, 0.7])
def test_nova_steps_are_the_distance_that_a_constant_gradient_covers(momentum, mu):
    model, settings = scalar().double(), LocalSettings(0.05, 1, mu)
    optimizer = SGD(model.parameters(), momentum=momentum)
    proximal = settings.apply(model, optimizer)
    for _ in range(12):
        model[0].weight.grad = torch.ones_like(model[0].weight)
        proximal.add_to_gradients()
        optimizer.step()
    distance = -model[0].weight.item() / 0.05
    assert settings.nova_steps(12, momentum=momentum) == pytest.approx(distance)
