"""The U-Net generator."""

import torch
from torch import Tensor, nn

from cyclegan_export.models.layers import LEAK, named, normed
from cyclegan_export.models.spec import UnetSpec


class Unet(nn.Module):
    def __init__(self, spec: UnetSpec) -> None:
        super().__init__()
        self.spec = spec
        widths = [spec.width * min(2**level, 8) for level in range(spec.levels)]
        self.downs = nn.ModuleList()
        for level, (inputs, outputs) in enumerate(zip([spec.in_channels, *widths], widths, strict=False)):
            conv = nn.Conv2d(inputs, outputs, 4, stride=2, padding=1)
            # The innermost map can be 1x1, which InstanceNorm would erase.
            plain = level in (0, spec.levels - 1)
            self.downs.append(named(conv=conv) if plain else normed(conv, affine=spec.affine))
        self.ups = nn.ModuleList()
        inputs = widths[-1]
        for outputs in reversed(widths[:-1]):
            up = nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1)
            self.ups.append(normed(up, affine=spec.affine))
            inputs = 2 * outputs
        self.head = named(conv=nn.ConvTranspose2d(inputs, spec.out_channels, 4, stride=2, padding=1))

    def forward(self, maps: Tensor) -> Tensor:
        return self.before_tanh(maps).tanh()

    def before_tanh(self, maps: Tensor) -> Tensor:
        skips = []
        for level, down in enumerate(self.downs):
            maps = down(nn.functional.leaky_relu(maps, LEAK) if level else maps)
            skips.append(maps)
        maps = skips.pop()
        for up in self.ups:
            maps = torch.cat([skips.pop(), up(maps.relu())], dim=1)
        picture: Tensor = self.head(maps.relu())
        return picture
