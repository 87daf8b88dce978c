import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.training.test_fast_convolutions import sped_up
from tests.training.test_helpers import penalty
from unbitrium_flwr.training import Classification, LocalSettings
from unbitrium_flwr.training.local import loop
from unbitrium_flwr.training.local.augmentation import crop, flip
from unbitrium_flwr.training.local.examples import Examples
from unbitrium_flwr.training.local.optimizers import build_optimizer
from unbitrium_flwr.training.models import MODELS, build_model


def images(count, shape=(1, 8, 8)):
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(count, *shape), dtype=np.uint8)
    return Examples(pixels, rng.integers(3, size=count), np.arange(count))


def train(model, data, settings, batch_size, rng=None, optimizer="sgd", **options):
    steps = build_optimizer(optimizer, model.parameters(), settings.lr, **options)
    client = loop.Client(model, Classification(), steps, settings, data)
    mean_loss = loop.train(client, rng or np.random.default_rng(0), batch_size)
    return client.steps, mean_loss


OPTIMIZERS = [
    ("sgd", torch.optim.SGD, {}),
    ("sgd", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}),
]
ADAPTIVE = [
    ("adam", torch.optim.Adam, {}),
    ("adamw", torch.optim.AdamW, {"weight_decay": 0.0}),
    ("adamw", torch.optim.AdamW, {"weight_decay": 0.1}),
    ("torch.optim:RMSprop", torch.optim.RMSprop, {"momentum": 0.5}),
]


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "options"),
    [(name, *row) for name in ("logistic", "mlp", "lenet") for row in OPTIMIZERS]
    + [("logistic", *row) for row in ADAPTIVE],
)
def test_the_local_loop_equals_a_textbook_one(name, ours, theirs, options):
    torch.manual_seed(0)
    model, data = build_model(name, (1, 8, 8), 3), images(21)
    textbook, start = copy.deepcopy(model), copy.deepcopy(model)
    settings, rng = LocalSettings(0.05, 2, 0.3), np.random.default_rng(1)
    steps, mean_loss = train(model, data, settings, 8, copy.deepcopy(rng), ours, **options)

    optimizer, losses = theirs(textbook.parameters(), lr=0.05, **options), []
    for _ in range(2):
        for rows in np.split(rng.permutation(21), [8, 16]):
            scores = textbook(torch.tensor(data.inputs[rows]) / 255)
            losses.append(functional.cross_entropy(scores, torch.tensor(data.labels[rows])))
            optimizer.zero_grad()
            (losses[-1] + penalty(textbook, start, 0.3)).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), textbook.state_dict())
    assert steps == 6
    assert mean_loss == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)


def test_evaluation_equals_a_single_pass():
    model, data = build_model("lenet", (3, 32, 32), 3), images(30, (3, 32, 32))
    scores, labels = model(torch.tensor(data.inputs) / 255), torch.tensor(data.labels)
    found = loop.evaluate(model, Classification(), data, 7, ["predictions"])
    assert found["predictions"].tolist() == scores.argmax(1).tolist()
    assert sum(found["losses"]) / 30 == pytest.approx(
        functional.cross_entropy(scores, labels).item()
    )


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (2, 19, 23), (1, 5, 7), (1, 40, 40)])
@pytest.mark.parametrize("rows", [1, 5])
def test_lenet_is_the_textbook_one(shape, rows):
    torch.manual_seed(0)
    model, data = build_model("lenet", shape, 3), images(rows, shape)
    data.inputs[:, :, : shape[1] // 2] = 0  # a blank background makes ties in the pooling
    sped_up(model, data.tensors(data.rows, "cpu")[0])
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
    train(model, data, LocalSettings(1.0, 1, 0), rows)
    steps = [before - now for before, now in zip(weights, model.parameters(), strict=True)]
    torch.testing.assert_close(steps, list(gradients), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rows", [1, 3])
def test_every_model_trains_on_a_last_batch_of_one(name, rows):
    model = build_model(name, (1, 8, 8), 3)
    steps, mean_loss = train(model, images(rows), LocalSettings(0.01, 1, 0), 2)
    assert steps == (2 if rows == 3 and name != "resnet18" else 1)
    assert 0 < mean_loss < 100


def test_model_sizes_are_the_published_ones():
    def size(*arguments):
        return sum(parameter.numel() for parameter in build_model(*arguments).parameters())

    assert size("lenet", (1, 28, 28), 10) == 156 + 2416 + 30840 + 10164 + 850
    assert size("resnet18-gn", (3, 32, 32), 10) == 11_173_962
    with pytest.raises(ValueError, match="needs images"):
        build_model("lenet", (60,), 10)


def test_crop_shifts_each_image_and_flip_mirrors_some():
    rng, image = np.random.default_rng(0), torch.arange(1.0, 2 * 32 * 32 + 1).view(2, 32, 32)
    padded = functional.pad(image, [4] * 4)
    shifts = {
        padded[:, y : y + 32, x : x + 32].numpy().tobytes() for y in range(9) for x in range(9)
    }
    batch = image.expand(1000, -1, -1, -1)
    assert {one.numpy().tobytes() for one in crop(batch, rng)} == shifts
    flipped = flip(batch, rng)
    mirrored = (flipped == image.flip(2)).all((1, 2, 3))
    assert 450 < mirrored.sum() < 550 and (flipped[~mirrored] == image).all()
