"""A U-Net's deep convolutions as one matrix product each, for training on a CPU in bf16.

Their kernels outweigh their maps, and there oneDNN's gradients run far below the CPU's peak.
A 4x4 window at stride 2 is 2x2 blocks of 2x2 pixels, so windows are made and undone by slicing alone.
"""

from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from cyclegan_export.train.winograd import Conv

LEAST_CHANNELS = 256
MOST_WINDOWS = 1024


def suits(layer: Conv) -> bool:
    shape = layer.kernel_size, layer.stride, layer.padding, layer.padding_mode, layer.groups
    is_wide = min(layer.in_channels, layer.out_channels) >= LEAST_CHANNELS
    return is_wide and shape == ((4, 4), (2, 2), (1, 1), "zeros", 1)


def convolve(layer: Conv, maps: Tensor) -> Tensor | None:
    """Without the bias, or None where nothing would be gained."""
    count, _, height, width = maps.shape
    rows, columns = (height, width) if layer.transposed else (height // 2, width // 2)
    if count * rows * columns > MOST_WINDOWS:
        return None
    pixels, kernels = maps.permute(0, 2, 3, 1), layer.weight.permute(0, 2, 3, 1).flatten(1)
    if layer.transposed:
        return _overlaid(pixels @ kernels).permute(0, 3, 1, 2)
    return (_windows(pixels, rows, columns) @ kernels.T).permute(0, 3, 1, 2)


def _windows(pixels: Tensor, rows: int, columns: int) -> Tensor:
    """From [N, H, W, C] to [N, rows, columns, 16 C]."""
    padded = pad(pixels, (0, 0, 1, 1, 1, 1))[:, : 2 * rows + 2, : 2 * columns + 2]
    blocks = padded.reshape(len(pixels), rows + 1, 2, columns + 1, -1).transpose(2, 3)
    across = torch.cat([blocks[:, :, :-1], blocks[:, :, 1:]], dim=4)
    return torch.cat([across[:, :-1], across[:, 1:]], dim=3).flatten(3)


def _overlaid(windows: Tensor) -> Tensor:
    """From [N, rows, columns, 16 C] to [N, H, W, C], adding up where they overlap."""
    count, rows, columns, _ = windows.shape
    quarters = windows.reshape(count, rows, columns, 2, 2, 2, -1)
    shifted = [
        pad(quarters[:, :, :, down, :, right], (0, 0, 0, 0, right, 1 - right, down, 1 - down))
        for down, right in product((0, 1), repeat=2)
    ]
    blocks = sum(shifted[1:], shifted[0])
    return blocks.transpose(2, 3).reshape(count, 2 * rows + 2, 2 * columns + 2, -1)[:, 1:-1, 1:-1]
