"""Speed up any model's 2D convolutions on a CPU, without changing its weights or its code.

A convolution puts its work off until it sees what the model does with the result. Where that is
ReLU and max pooling, it pools first, which leaves a quarter of the values, or does both at once.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from unbitrium_flwr.training.models.pooled_convolution import pooled_convolution

_MOST_INPUTS, _MOST_OUTPUTS, _MOST_PIXELS = 6, 16, 32 * 32  # Past these, torch's kernels win.
_TOLERANCE = 1e-3


class FastConv2d(nn.Conv2d):
    """Takes the place of a plain `nn.Conv2d` as its class."""

    defers = True
    # Whether the result may lie in memory with its channels last, on which `view` fails.
    any_layout = True

    def forward(self, input: Tensor) -> Tensor:
        # Hooks expect a real tensor, and torch.func cannot look into the pooled kernel.
        watched = self._forward_hooks or self._backward_hooks or self._backward_pre_hooks
        if watched or input.ndim != 4 or torch._C._are_functorch_transforms_active():
            return super().forward(input)
        input = input.value() if isinstance(input, _Deferred) else input
        deferred = _Deferred(self, input, self.weight, self.bias)
        return cast(Tensor, deferred) if self.defers else deferred.value()


class _Deferred:
    """The result of a convolution, and perhaps of a ReLU, that has not been computed yet."""

    unpooled: set[nn.Module] | None = None  # While a model is tried: whose result was needed whole.

    def __init__(self, layer: FastConv2d, *operands: Any, rectified: bool = False) -> None:
        self._layer, self._operands, self._rectified = layer, operands, rectified
        self._value: Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and first._value is None:
            if function in (functional.relu, torch.relu):
                return first.relu_() if kwargs.get("inplace") else first.relu()
            if function is functional.max_pool2d:
                return first._pooled(*args[1:], **kwargs)
        return function(*_computed(args), **_computed(kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)

    def relu(self) -> Any:
        if self._value is not None:
            return self._value.relu()
        return _Deferred(self._layer, *self._operands, rectified=True)

    def relu_(self) -> Any:
        if self._value is not None:
            return self._value.relu_()
        self._rectified = True
        return self

    def value(self) -> Tensor:
        """Compute the whole result."""
        if self._value is None:
            if _Deferred.unpooled is not None:
                _Deferred.unpooled.add(self._layer)
            value = self._convolved() if self._layer.any_layout else self._convolved_as_is()
            self._value = value.relu() if self._rectified else value
        return self._value

    def _convolved_as_is(self) -> Tensor:
        return self._layer._conv_forward(*self._operands)

    def _convolved(self) -> Tensor:
        images, weight, bias = self._operands
        return self._layer._conv_forward(images.to(memory_format=torch.channels_last), weight, bias)

    def _pooled(self, kernel_size: Any, stride: Any = None, **options: Any) -> Tensor:
        halves = _is(kernel_size, 2) and (stride is None or _is(stride, 2))
        plain = _is(options.get("padding", 0), 0) and _is(options.get("dilation", 1), 1)
        if halves and plain and not options.get("ceil_mode") and self._suits_one_product():
            padding = cast(tuple[int, int], self._layer.padding)
            images, weight, bias = self._operands
            return pooled_convolution(images, weight, bias, padding, self._rectified)
        pooled = functional.max_pool2d(self._convolved(), kernel_size, stride, **options)
        pooled = pooled.relu() if self._rectified else pooled
        return pooled if self._layer.any_layout else pooled.contiguous()

    def _suits_one_product(self) -> bool:
        layer, (images, weight, _) = self._layer, self._operands
        return (
            layer.in_channels <= _MOST_INPUTS
            and layer.out_channels <= _MOST_OUTPUTS
            and images.shape[2] * images.shape[3] <= _MOST_PIXELS
            and layer.stride == layer.dilation == (1, 1)
            and (layer.groups, layer.padding_mode, type(layer.padding)) == (1, "zeros", tuple)
            and images.dtype == weight.dtype == torch.float32
            and images.is_cpu
            and not torch.is_autocast_enabled("cpu")
        )


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.value(), name)(*_computed(others))


# For a branch of the model that the trial did not take.
for _name in "add radd iadd sub rsub isub mul rmul imul truediv matmul neg pow getitem len".split():  # noqa: SIM905
    setattr(_Deferred, f"__{_name}__", _forwarded(f"__{_name}__"))


def _is(size: Any, side: int) -> bool:
    return size in (side, (side, side), [side, side])


def _computed(value: Any) -> Any:
    if isinstance(value, _Deferred):
        return value.value()
    if type(value) in (list, tuple):
        return type(value)(map(_computed, value))
    return {key: _computed(v) for key, v in value.items()} if type(value) is dict else value


def speed_up(model: nn.Module, outputs: Callable[[bool], Any]) -> None:
    """Use the fastest convolutions with which the model still gives the same numbers, if any.

    `outputs(training)` runs the model, from the same state each time, on a few examples.
    """
    layers = [layer for layer in model.modules() if type(layer) is nn.Conv2d]
    if not layers:
        return
    expected: list[Tensor] = []
    for any_layout in (True, False):
        try:
            if any_layout:
                expected = _numbers(model, outputs)
            _convert(layers, outputs, any_layout)
            pairs = zip(_numbers(model, outputs), expected, strict=True)
            if expected and all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs):
                return
        except Exception:  # The model then runs as it is, and shows any error of its own.
            continue
    for layer in layers:
        layer.__class__ = nn.Conv2d


def _convert(layers: list[nn.Conv2d], outputs: Callable[[bool], Any], any_layout: bool) -> None:
    for layer in layers:
        layer.__class__ = _CLASSES[True, any_layout]
    _Deferred.unpooled = unpooled = set[nn.Module]()
    try:
        for training in (True, False):
            _computed(outputs(training))
    finally:
        _Deferred.unpooled = None
    for whole in unpooled:
        whole.__class__ = _CLASSES[False, any_layout]
    outputs(True)


def _numbers(model: nn.Module, outputs: Callable[[bool], Any]) -> list[Tensor]:
    """Return outputs and gradients. Dropout is off: its masks follow the layout in memory."""
    with torch.enable_grad():
        result = outputs(False)
        if not (isinstance(result, Tensor) and result.requires_grad):
            return []
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        direction = torch.arange(result.numel()).cos().view(result.shape).to(result)
        gradients = torch.autograd.grad(result, weights, direction, materialize_grads=True)
    return [result.detach(), torch.cat([gradient.to_dense().flatten() for gradient in gradients])]


_CLASSES = {
    (defers, any_layout): type(
        "Conv2d", (FastConv2d,), {"defers": defers, "any_layout": any_layout}
    )
    for defers in (True, False)
    for any_layout in (True, False)
}
