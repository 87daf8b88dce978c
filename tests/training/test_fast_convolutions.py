import copy
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from unbitrium_flwr.training.models import pooled_convolution as kernel
from unbitrium_flwr.training.models.fast_convolutions import FastConv2d
from unbitrium_flwr.training.models.reusable import ReusableModel


def sped_up(model, images):
    ReusableModel(model).speed_up(images, nullcontext)
    return model.train()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.tuples(*[st.integers(1, 3)] * 3),
    st.tuples(*[st.integers(1, 4)] * 2),
    st.tuples(*[st.integers(5, 8)] * 2),
    st.tuples(*[st.integers(0, 2)] * 2),
    st.tuples(*[st.booleans()] * 3),
)
def test_the_pooled_kernel_is_torchs_two(counts, size, sides, padding, flags):
    (batch, inputs, outputs), (has_bias, relu, wide) = counts, flags
    torch.manual_seed(0)
    shapes = [(batch, inputs, *sides), (outputs, inputs, *size), (outputs,)][: 2 + has_bias]
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = functional.max_pool2d(functional.conv2d(*leaves, padding=padding), 2)
    expected, direction = expected.relu() if relu else expected, torch.randn(expected.shape)
    gradients = torch.autograd.grad(expected, leaves, direction)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "_WIDE_VECTORS", kernel._WIDE_VECTORS and wide)
        actual = kernel.pooled_convolution(*[*leaves, None][:3], padding, relu)
        torch.testing.assert_close(actual, expected)
        for _ in range(2):
            found = torch.autograd.grad(actual, leaves, direction, retain_graph=True)
            torch.testing.assert_close(found, gradients)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * torch.as_tensor(x) if torch.is_tensor(x) else None)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def in_place(maps):
    functional.relu(maps, inplace=True)
    return functional.max_pool2d(maps, 2).mul_(2)


# What a model does with a convolution's result, and whether it can be put off until pooling.
USES = {
    "relu, pool": (lambda maps: functional.max_pool2d(functional.relu(maps), 2), True),
    "pool, relu": (nn.Sequential(nn.MaxPool2d(2, 2), nn.ReLU(inplace=True)), True),
    "in place": (in_place, True),
    "view": (lambda maps: functional.max_pool2d(maps.relu(), 2).view(-1, 16), True),
    "wide pool": (lambda maps: functional.max_pool2d(torch.relu(maps), 3, 2, 1), True),
    "tanh": (lambda maps: functional.max_pool2d(maps.tanh(), 2), False),
    "skip": (lambda maps: functional.max_pool2d(maps, 2) + maps[:, :, ::2, ::2], False),
    "indices": (lambda maps: functional.max_pool2d(maps, 2, return_indices=True)[0], False),
    "whole view": (lambda maps: maps.view(len(maps), -1), False),
    "own function": (Doubled.apply, None),
}


class Net(nn.Module):
    def __init__(self, channels, use):
        super().__init__()
        self.convolution, self.use = nn.Conv2d(2, channels, 3, padding=1), use

    def forward(self, images):
        return self.use(self.convolution(images)).reshape(len(images), -1)


def derivatives(model, images):
    """The outputs, the gradients, and those of a penalty on the gradients."""
    outputs, weights = model(images), list(model.parameters())
    first = torch.autograd.grad(outputs.sin().sum(), weights, create_graph=True)
    return outputs, first, torch.autograd.grad(first[0].square().mean(), weights)


@pytest.mark.parametrize("channels", [4, 32])
@pytest.mark.parametrize("name", USES)
def test_any_model_keeps_its_numbers(name, channels):
    torch.manual_seed(0)
    use, pooled = USES[name]
    plain, images = Net(channels, use), torch.randn(5, 2, 8, 8)
    fast = sped_up(copy.deepcopy(plain), images[:3])
    if pooled is None:
        assert type(fast.convolution) is nn.Conv2d
    elif name != "view":
        assert isinstance(fast.convolution, FastConv2d) and fast.convolution.defers == pooled
    for model in (fast, copy.deepcopy(fast)):
        expected = derivatives(plain, images)
        torch.testing.assert_close(derivatives(model, images), expected, rtol=1e-3, atol=1e-3)


def test_hooks_torch_func_and_untried_branches_still_work():
    plain, images = Net(4, USES["relu, pool"][0]), torch.randn(3, 2, 8, 8)
    fast = sped_up(copy.deepcopy(plain), images)
    torch.testing.assert_close(torch.func.vmap(fast)(images[:, None])[:, 0], plain(images))
    seen = []
    with fast.convolution.register_forward_hook(lambda _, __, maps: seen.append(maps)):
        fast(images)
    torch.testing.assert_close(seen[0], plain.convolution(images))
    plain.use = fast.use = lambda maps: torch.cat([1 + maps * maps, maps.relu()], 1)[
        :, : maps.size(1) + 1
    ]
    torch.testing.assert_close(fast(images), plain(images))
