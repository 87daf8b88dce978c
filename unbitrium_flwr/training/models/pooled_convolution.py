"""A convolution and its 2x2 max pooling as one autograd step, for few channels on a CPU.

torch's kernels fill vector registers with channels, and small nets have too few. With the batch
as the last axis, the two become one matrix product and a maximum.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, ...]

# `@` uses AVX-512 only on Intel's processors. oneDNN's product, which torch.compile calls by
# this name, uses it on AMD's too, and is twice as fast there.
_WIDE_VECTORS = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
)


class _Plan(NamedTuple):
    """Index tables for one shape of image and kernel."""

    pooled: tuple[int, int]  # the output's height and width
    taps: Tensor  # where each weight lies, with the kernel in each of a patch's four corners
    sources: Tensor  # which padded pixel each value of each patch is
    uses: Tensor  # the values that each real pixel becomes, pixel by pixel,
    first_uses: Tensor  # and where each pixel's begin


@lru_cache(maxsize=64)
def _plan(image: Shape, kernel: Shape, padding: tuple[int, int]) -> _Plan:
    (channels, height, width), (top, left) = image, padding
    inside = torch.ones(kernel, dtype=torch.bool)
    corners = [functional.pad(inside, (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)]
    size = torch.Size((channels, height + 2 * top, width + 2 * left))
    pixels = torch.arange(size.numel()).view(size)
    patches = pixels.unfold(1, kernel[2] + 1, 2).unfold(2, kernel[3] + 1, 2)
    sources = patches.permute(0, 3, 4, 1, 2).flatten()
    inner = pixels[:, top : top + height, left : left + width].flatten()
    ordered, uses = sources.sort(stable=True)
    real = torch.isin(ordered, inner)
    return _Plan(
        (patches.shape[1], patches.shape[2]),
        torch.stack(corners).flatten().nonzero().flatten(),
        sources,
        uses[real],
        torch.searchsorted(ordered[real], inner),
    )


def pooled_convolution(
    images: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int], relu: bool
) -> Tensor:
    """Return `max_pool2d(conv2d(...), 2)`, and its ReLU if asked, with the batch last in memory."""
    if torch.is_grad_enabled():
        return _PooledConvolution.apply(images, weight, bias, padding, relu)
    return _forward(images, weight, bias, padding, relu)[0]


def _forward(
    images: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int], relu: bool
) -> tuple[Any, ...]:
    batch, (channels, inputs, height, width) = len(images), weight.shape
    plan = _plan(images.shape[1:], weight.shape, padding)
    maps = _batch_last(images)
    if any(padding):
        margins = (0, 0, padding[1], padding[1], padding[0], padding[0])
        maps = functional.pad(maps.view(*images.shape[1:], batch), margins).view(-1, batch)
    patches = maps.index_select(0, plan.sources).view(inputs * (height + 1) * (width + 1), -1)
    kernels = patches.new_zeros(4 * channels, len(patches))
    kernels.view(-1).scatter_(0, plan.taps, weight.reshape(-1).expand(4, -1).flatten())
    candidates = _product(kernels, patches).view(4, channels, -1)
    largest = candidates.amax(0)
    output = largest.clone() if bias is None else largest + bias.view(-1, 1)
    if relu:
        output.relu_()
    # Without detach this is a view, which the next layer may not change in place.
    images = output.view(channels, *plan.pooled, batch).permute(3, 0, 1, 2).detach()
    return images, plan, patches, kernels, candidates, largest, output


class _PooledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        images, weight, bias, ctx.padding, ctx.relu = arguments
        result, plan, patches, kernels, candidates, largest, output = _forward(*arguments)
        ctx.parts = (
            plan,
            patches,
            kernels,
            candidates.eq_(largest),
            output.sign() if ctx.relu else 1,
        )
        ctx.save_for_backward(images, weight, bias)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or ctx.parts is None:
            return _gradients_by_torch(ctx, gradient)
        images, weight, _ = ctx.saved_tensors
        (plan, patches, kernels, winners, passes), ctx.parts = ctx.parts, None
        error = _batch_last(gradient).view(len(weight), -1) * passes
        to_images = to_weight = None
        to_bias = error.sum(1) if ctx.needs_input_grad[2] else None
        # Equal candidates, as on a blank background, share the gradient.
        error = winners.mul_(error.div_(winners.sum(0))).flatten(0, 1)
        if ctx.needs_input_grad[0]:
            by_use = _product(kernels.T, error).view(len(plan.sources), -1)
            by_pixel = functional.embedding_bag(plan.uses, by_use, plan.first_uses, mode="sum")
            to_images = by_pixel.T.view_as(images)
        if ctx.needs_input_grad[1]:
            by_corner = _product(error, patches.T).view(-1).index_select(0, plan.taps)
            to_weight = by_corner.view(4, *weight.shape).sum(0)
        return to_images, to_weight, to_bias, None, None


def _gradients_by_torch(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Leave second derivatives, and a second pass backward, to torch's own kernels."""
    inputs, higher = ctx.saved_tensors, torch.is_grad_enabled()
    needed = [tensor for tensor, needs in zip(inputs, ctx.needs_input_grad, strict=False) if needs]
    with torch.enable_grad():
        images, weight, bias = inputs
        output = functional.max_pool2d(functional.conv2d(images, weight, bias, 1, ctx.padding), 2)
        output = output.relu() if ctx.relu else output
    found = iter(torch.autograd.grad(output, needed, gradient, create_graph=higher))
    return tuple(next(found) if needs else None for needs in ctx.needs_input_grad)


def _batch_last(images: Tensor) -> Tensor:
    # torch transposes a matrix much faster than it permutes four axes.
    return images.flatten(1).T.contiguous()


def _product(left: Tensor, right: Tensor) -> Tensor:
    if _WIDE_VECTORS:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right
