"""The layers that the networks share."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

LEAK = 0.2


class InstanceNorm(nn.InstanceNorm2d):
    """InstanceNorm, spelled out where training needs that to be fast or right."""

    def forward(self, maps: Tensor) -> Tensor:
        # The stock operator reshapes to a batch norm, which forces channels_last maps through a copy that
        # the compiler cannot fuse. For one picture, torch 2.14 also misreads a channels_last gradient there.
        if not (self.training and (torch.compiler.is_compiling() or len(maps) == 1)):
            return super().forward(maps)
        variance, mean = torch.var_mean(maps.float(), dim=(2, 3), correction=0, keepdim=True)
        normed = (maps - mean) * torch.rsqrt(variance + self.eps)
        if self.affine:
            normed = normed * self.weight[:, None, None] + self.bias[:, None, None]
        return normed.to(maps.dtype)


def named(**layers: nn.Module | None) -> nn.Sequential:
    """Layers in order, under the names that weights files know them by."""
    return nn.Sequential(OrderedDict((name, layer) for name, layer in layers.items() if layer is not None))


def normed(
    conv: nn.Conv2d | nn.ConvTranspose2d, activation: nn.Module | None = None, *, affine: bool = False
) -> nn.Sequential:
    """A convolution, InstanceNorm and an activation."""
    # InstanceNorm subtracts each channel's mean, so a bias just before it has no effect.
    conv.bias = None
    return named(conv=conv, norm=InstanceNorm(conv.out_channels, affine=affine), activation=activation)
