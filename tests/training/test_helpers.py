import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from unbitrium_flwr.training import LocalSettings, ProximalTerm, local, nova_steps
from unbitrium_flwr.training.models import MODELS, build_model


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


def images(count, shape=(1, 8, 8)):
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(count, *shape), dtype=np.uint8)
    return local.Examples(pixels, rng.integers(3, size=count), np.arange(count))


@pytest.mark.parametrize("name", ["logistic", "mlp", "lenet"])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "weight_decay": 0.01}])
def test_the_local_loop_equals_a_textbook_one(name, options):
    torch.manual_seed(0)
    model, data = build_model(name, (1, 8, 8), 3), images(21)
    textbook, start = copy.deepcopy(model), copy.deepcopy(model)
    settings, rng = LocalSettings(0.05, 2, 0.3), np.random.default_rng(1)
    work = local.train(model, data, settings, copy.deepcopy(rng), batch_size=8, **options)

    optimizer, losses = torch.optim.SGD(textbook.parameters(), lr=0.05, **options), []
    for _ in range(2):
        for rows in np.split(rng.permutation(21), [8, 16]):
            scores = textbook(torch.tensor(data.inputs[rows]) / 255)
            losses.append(functional.cross_entropy(scores, torch.tensor(data.labels[rows])))
            optimizer.zero_grad()
            (losses[-1] + penalty(textbook, start, 0.3)).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), textbook.state_dict())
    assert work.steps == 6
    assert work.mean_loss == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)


def test_evaluation_equals_a_single_pass():
    model, data = build_model("lenet", (3, 32, 32), 3), images(30, (3, 32, 32))
    scores, labels = model(torch.tensor(data.inputs) / 255), torch.tensor(data.labels)
    correct, losses = local.evaluate(model, data, batch_size=7)
    assert correct == (scores.argmax(1) == labels).sum()
    assert sum(losses) / 30 == pytest.approx(functional.cross_entropy(scores, labels).item())


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (2, 19, 23), (1, 5, 7), (1, 40, 40)])
@pytest.mark.parametrize("rows", [1, 5])
def test_lenet_is_the_textbook_one(shape, rows):
    torch.manual_seed(0)
    model, data = build_model("lenet", shape, 3), images(rows, shape)
    data.inputs[:, :, : shape[1] // 2] = 0  # a blank background makes ties in the pooling
    weights = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    inputs, labels = data.tensors(data.rows, "cpu")
    scores = inputs
    for weight, bias in (weights[:2], weights[2:4]):
        scores = functional.conv2d(scores, weight, bias, padding=2 if shape[1] < 16 else 0)
        scores = functional.max_pool2d(scores.relu(), 2)
    scores = functional.linear(scores.flatten(1), *weights[4:6])
    for layer in (weights[6:8], weights[8:]):
        scores = functional.linear(scores.relu(), *layer)
    gradients = torch.autograd.grad(functional.cross_entropy(scores, labels), weights)

    with torch.no_grad():
        torch.testing.assert_close(model(inputs), scores)
    local.train(model, data, LocalSettings(1.0, 1, 0), np.random.default_rng(0), batch_size=rows)
    steps = [before - now for before, now in zip(weights, model.parameters(), strict=True)]
    torch.testing.assert_close(steps, list(gradients), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rows", [1, 3])
def test_every_model_trains_on_a_last_batch_of_one(name, rows):
    model = build_model(name, (1, 8, 8), 3)
    work = local.train(
        model, images(rows), LocalSettings(0.01, 1, 0), np.random.default_rng(0), batch_size=2
    )
    assert work.steps == (2 if rows == 3 and name != "resnet18" else 1)
    assert 0 < work.mean_loss < 100


def test_model_sizes_are_the_published_ones():
    def size(*arguments):
        return sum(parameter.numel() for parameter in build_model(*arguments).parameters())

    assert size("lenet", (1, 28, 28), 10) == 156 + 2416 + 30840 + 10164 + 850
    assert size("resnet18-gn", (3, 32, 32), 10) == 11_173_962
    with pytest.raises(ValueError, match="needs images"):
        build_model("lenet", (60,), 10)
