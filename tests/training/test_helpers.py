import copy

import pytest
import torch
from torch import nn

from unbitrium_flwr.training import LocalSettings, ProximalTerm, nova_steps


def penalty(model, start, mu):
    pairs = zip(model.parameters(), start.parameters(), strict=True)
    return mu / 2 * sum((now - then.detach()).square().sum() for now, then in pairs)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_the_proximal_gradient_is_autograds_over_several_batches(optimizer):
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("frozen", "always", "sometimes")})
    model["frozen"].requires_grad_(False)
    start, proximal = copy.deepcopy(model), ProximalTerm(model, mu=0.7)
    steps = optimizer(model.parameters(), lr=0.1)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for batch in range(5):
        hidden = model["always"](model["frozen"](torch.randn(8, 3)))
        loss = (hidden if batch % 2 else model["sometimes"](hidden)).square().mean()
        expected = torch.autograd.grad(
            loss + penalty(model, start, 0.7), trained, retain_graph=True
        )
        steps.zero_grad()
        loss.backward()
        proximal.add_to_gradients()
        torch.testing.assert_close([parameter.grad for parameter in trained], list(expected))
        steps.step()
    assert model["frozen"].weight.grad is None
    assert penalty(model, start, 0.7) > 0


def test_sparse_gradients_stay_sparse():
    model = nn.Embedding(4, 1, sparse=True, _weight=torch.zeros(4, 1))
    proximal = ProximalTerm(model, mu=2.0)
    model.weight.data[3] = 5
    model(torch.tensor([0])).sum().backward()
    proximal.add_to_gradients()
    assert model.weight.grad.is_sparse
    assert model.weight.grad.to_dense().flatten().tolist() == [1, 0, 0, 10]


@pytest.mark.parametrize("mu", [-1, float("nan"), float("inf")])
def test_a_bad_mu_is_refused(mu):
    with pytest.raises(ValueError, match=f"mu.*{mu}"):
        ProximalTerm(nn.Linear(1, 1), mu)


def test_settings_are_applied_with_the_groups_ratios_kept():
    model = nn.Linear(1, 1)
    groups = [{"params": model.weight, "lr": 0.1}, {"params": model.bias, "lr": 0.4}]
    optimizer = torch.optim.SGD(groups)
    config = {"lr": 0.2, "local-epochs-scale": 0.01, "proximal_mu": 0.3}
    settings = LocalSettings.read(config, lr=0.4, epochs=4)
    assert settings.apply(model, optimizer).mu == 0.3
    assert [group["lr"] for group in optimizer.param_groups] == [0.05, 0.2]
    assert list(settings.confirmation().values()) == [0.2, 1, 0.3]


@pytest.mark.parametrize("steps", [1, 7, 40])
def test_nova_steps_are_the_papers_closed_forms(steps):
    rho, shrink = 0.9, 0.1 * 0.5
    with_momentum = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
    assert nova_steps(steps, momentum=rho) == pytest.approx(with_momentum)
    assert nova_steps(steps, lr=0.1, mu=0.5) == pytest.approx((1 - (1 - shrink) ** steps) / shrink)
