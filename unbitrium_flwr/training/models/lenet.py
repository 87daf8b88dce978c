"""LeNet 6-16-120-84, with a faster way through its convolutions on a CPU.

torch's kernels fill vector registers with channels, and LeNet has too few. With the batch as the
last axis, a convolution and its pooling become one matrix product and a maximum.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from unbitrium_flwr.training.models.dense import DenseNet, Shape

_KERNEL = 5
_PATCH = _KERNEL + 1  # the side of what one pooled value sees
_MOST_PIXELS = 32 * 32  # The patches of larger images leave the cache.


class _Pass(NamedTuple):
    """What a forward pass leaves for the backward one."""

    patches: Tensor
    kernels: Tensor
    candidates: Tensor
    largest: Tensor
    output: Tensor


class PooledConvolution(nn.Conv2d):
    """A 5x5 convolution, 2x2 max pooling and ReLU, for maps of one shape."""

    def __init__(self, shape: Shape, channels: int, padding: int) -> None:
        super().__init__(shape[0], channels, _KERNEL, padding=padding)
        self._shape = shape
        self.output_shape = (channels, *((n + 2 * padding - _KERNEL + 1) // 2 for n in shape[1:]))
        # Where each weight lies, with the kernel put in each of the four corners of a patch.
        inside = torch.ones(self.weight.shape, dtype=torch.bool)
        corners = [functional.pad(inside, (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)]
        self._taps = torch.stack(corners).flatten().nonzero().flatten()
        self._margins = (0, 0, *[padding] * 4)
        self.is_small = shape[1] * shape[2] <= _MOST_PIXELS
        if self.is_small:
            self._index_patches(padding)

    def _index_patches(self, padding: int) -> None:
        """Note which padded pixel each value of a patch is, and where each pixel goes."""
        channels, height, width = self._shape
        size = torch.Size((channels, height + 2 * padding, width + 2 * padding))
        pixels = torch.arange(size.numel()).view(size)
        patches = pixels.unfold(1, _PATCH, 2).unfold(2, _PATCH, 2)
        self._sources = patches.permute(0, 3, 4, 1, 2).flatten()
        inner = pixels[:, padding : padding + height, padding : padding + width].flatten()
        ordered, uses = self._sources.sort(stable=True)
        real = torch.isin(ordered, inner)
        self._uses, self._first_uses = uses[real], torch.searchsorted(ordered[real], inner)

    def forward(self, input: Tensor) -> Tensor:
        # Pooling before ReLU gives the same values with a quarter of the work.
        return functional.max_pool2d(super().forward(input), 2).relu_()

    def forward_batch_last(self, maps: Tensor) -> _Pass:
        """Take (pixels, batch) to an output of (channels, pooled pixels * batch)."""
        batch = maps.shape[1]
        if any(self._margins):
            maps = functional.pad(maps.view(*self._shape, batch), self._margins).view(-1, batch)
        patches = maps.index_select(0, self._sources).view(self.in_channels * _PATCH**2, -1)
        kernels = patches.new_zeros(4 * self.out_channels, len(patches))
        kernels.view(-1).scatter_(0, self._taps, self.weight.view(-1).expand(4, -1).flatten())
        candidates = (kernels @ patches).view(4, self.out_channels, -1)
        largest = candidates.amax(0)
        output = (largest + self.bias.view(-1, 1)).relu_()  # type: ignore[union-attr]
        return _Pass(patches, kernels, candidates, largest, output)

    def backward_batch_last(self, done: _Pass, error: Tensor) -> Tensor:
        """Set the gradients from the output's, and return those of the candidates."""
        error = done.output.sign_().mul_(error.view_as(done.output))
        self.bias.grad = error.sum(1)  # type: ignore[union-attr]
        # Equal candidates, as on a blank background, share the gradient.
        winners = done.candidates.eq_(done.largest)
        error = winners.mul_(error.div_(winners.sum(0))).flatten(0, 1)
        by_corner = (error @ done.patches.T).view(-1).index_select(0, self._taps)
        self.weight.grad = by_corner.view(4, *self.weight.shape).sum(0)
        return error

    def input_gradient(self, done: _Pass, error: Tensor) -> Tensor:
        """Take the candidates' gradient to that of the (pixels, batch) input."""
        by_use = (done.kernels.T @ error).view(len(self._sources), -1)
        return functional.embedding_bag(self._uses, by_use, self._first_uses, mode="sum")


class LeNet(nn.Module):
    """Images under 16 pixels a side are padded."""

    def __init__(self, input_shape: Shape, num_classes: int) -> None:
        super().__init__()
        padding = 2 if min(input_shape[1:]) < 16 else 0
        self.conv1 = PooledConvolution(input_shape, 6, padding)
        self.conv2 = PooledConvolution(self.conv1.output_shape, 16, padding)
        self.head = DenseNet(self.conv2.output_shape, num_classes, hidden=(120, 84))

    def suits(self, images: Tensor) -> bool:
        """Say whether `backpropagate` takes these."""
        return images.is_cpu and self.conv1.is_small

    def forward(self, images: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not self.suits(images):
            return self.head(self.conv2(self.conv1(images.to(memory_format=torch.channels_last))))
        return self.head(self._features(images)[-1])

    def backpropagate(self, images: Tensor, labels: Tensor) -> Tensor:
        """Set the cross-entropy's gradients by hand and return it; call with autograd off."""
        first, second, features = self._features(images)
        loss = self.head.backpropagate(features, labels, to_inputs=True)
        error = self.conv2.backward_batch_last(second, features.grad.T)  # type: ignore[union-attr]
        self.conv1.backward_batch_last(first, self.conv2.input_gradient(second, error))
        return loss

    def _features(self, images: Tensor) -> tuple[_Pass, _Pass, Tensor]:
        batch = len(images)
        first = self.conv1.forward_batch_last(images.flatten(1).T.contiguous())
        second = self.conv2.forward_batch_last(first.output.view(-1, batch))
        return first, second, second.output.view(-1, batch).T
