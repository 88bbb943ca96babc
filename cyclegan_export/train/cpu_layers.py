"""Faster ways to the same values and gradients, for training on a CPU."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate, leaky_relu, pad, relu
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

from cyclegan_export.train import small_maps, winograd

MOST_THIN_CHANNELS = 3
Shortcut = Callable[[winograd.Conv, Tensor], Tensor | None]


def use_cpu_layers(network: nn.Module, precision: str, *, compiled: bool) -> None:
    """Change how the layers that gain are computed. Their weights, and the weights' names, stay."""
    for layer in network.modules():
        if isinstance(layer, winograd.Conv):
            if precision == "fp32" and winograd.suits(layer):
                _reroute(layer, winograd.convolve)
            if precision == "bf16" and compiled and small_maps.suits(layer):
                _reroute(layer, small_maps.convolve)
    if precision == "fp32" and compiled:
        _steer_compiler(network)


def _steer_compiler(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and _is_thin(layer):
            layer.forward = MethodType(_convolve_thin, layer)  # type: ignore[method-assign]
        if isinstance(layer, nn.Upsample) and (layer.mode, layer.scale_factor) == ("bilinear", 2):
            layer.forward = MethodType(lambda _, maps: doubled(maps), layer)  # type: ignore[method-assign]
    network.forward = MethodType(_without_masks, network)


def _without_masks(network: nn.Module, *inputs: Any) -> Any:
    with _Maskless():
        return type(network).forward(network, *inputs)


class _Maskless(TorchFunctionMode):
    """For a ReLU's gradient the compiler would keep booleans, which make its loops ten times as slow."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (relu, Tensor.relu):
            return _Rectifier.apply(args[0], 0.0)
        if function is leaky_relu:
            return _Rectifier.apply(args[0], kwargs["negative_slope"] if len(args) == 1 else args[1])
        return function(*args, **(kwargs or {}))


class _Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, leak: float) -> Tensor:
        ctx.save_for_backward(maps)
        ctx.leak = leak
        return torch.maximum(maps, leak * maps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0].sign().clamp(min=ctx.leak), None


@torch.library.custom_op("cgx::doubled", mutates_args=())
def doubled(maps: Tensor) -> Tensor:
    """Hidden from the compiler, whose own gradient for it scatters, and takes five times as long."""
    doubled: Tensor = interpolate(maps, scale_factor=2, mode="bilinear")
    return doubled.contiguous(memory_format=torch.channels_last)


@doubled.register_fake
def _(maps: Tensor) -> Tensor:
    count, channels, height, width = maps.shape
    return maps.new_empty(count, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def _gradient_of_doubled(ctx: Any, gradient: Tensor) -> Any:
    count, channels, height, width = gradient.shape
    source = count, channels, height // 2, width // 2
    return torch.ops.aten.upsample_bilinear2d_backward(gradient, (height, width), source, False)


doubled.register_autograd(_gradient_of_doubled)


def _reroute(layer: winograd.Conv, shortcut: Shortcut) -> None:
    def forward(layer: winograd.Conv, maps: Tensor) -> Tensor:
        result = shortcut(layer, maps)
        if result is not None:
            return _biased(layer, result)
        return type(layer).forward(layer, maps)  # type: ignore[arg-type]

    layer.forward = MethodType(forward, layer)  # type: ignore[method-assign]


def _biased(layer: winograd.Conv, maps: Tensor) -> Tensor:
    return maps if layer.bias is None else maps + layer.bias[:, None, None].to(maps.dtype)


def _is_thin(layer: nn.Conv2d) -> bool:
    thin = min(layer.in_channels, layer.out_channels) <= MOST_THIN_CHANNELS
    return thin and (layer.kernel_size, layer.stride, layer.groups) == ((7, 7), (1, 1), 1)


def _convolve_thin(layer: nn.Conv2d, maps: Tensor) -> Tensor:
    padded = pad(maps, [int(layer.padding[0])] * 4, layer.padding_mode.replace("zeros", "constant"))
    return _biased(layer, _Thin.apply(padded, layer.weight))


class _Thin(torch.autograd.Function):
    """The stem and the head. oneDNN fills its vectors with output channels, so each step is given many."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(maps, weight)
        return _correlate(maps, weight, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        maps, weight = ctx.saved_tensors
        turned, margin = _turned(weight), weight.shape[2] - 1
        of_maps = _correlate(gradient, turned, margin) if ctx.needs_input_grad[0] else None
        if len(weight) > MOST_THIN_CHANNELS:
            return of_maps, conv2d_weight(maps, weight.shape, gradient)
        return of_maps, _turned(conv2d_weight(pad(gradient, [margin] * 4), turned.shape, maps))


def _turned(weight: Tensor) -> Tensor:
    return weight.flip(2, 3).transpose(0, 1)


def _correlate(maps: Tensor, weight: Tensor, margin: int) -> Tensor:
    outputs, inputs, size, _ = weight.shape
    if outputs > MOST_THIN_CHANNELS:
        return conv2d(pad(maps, [margin] * 4), weight)
    # Each row of the kernel gets output channels of its own, and these are shifted and added.
    by_row = weight.permute(2, 0, 1, 3).reshape(size * outputs, inputs, 1, size)
    rows = pad(conv2d(maps, by_row, padding=(0, margin)), (0, 0, margin, margin)).split(outputs, dim=1)
    height = rows[0].shape[2] - size + 1
    shifted: list[Tensor] = [row[:, :, down : down + height] for down, row in enumerate(rows)]
    return sum(shifted[1:], shifted[0])
