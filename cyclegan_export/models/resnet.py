"""The ResNet generator."""

from torch import Tensor, nn

from cyclegan_export.models.layers import named, normed
from cyclegan_export.models.spec import Padding, ResnetSpec


class Resnet(nn.Module):
    def __init__(self, spec: ResnetSpec) -> None:
        super().__init__()
        self.spec = spec
        full, half, trunk, *inner, half_up, full_up = spec.layer_widths
        self.stem = normed(_same_size(spec.in_channels, full, 7, spec.padding), nn.ReLU(), affine=spec.affine)
        self.downs = nn.Sequential(_down(full, half, spec), _down(half, trunk, spec))
        self.blocks = nn.Sequential(*(Block(trunk, width, spec) for width in inner))
        self.ups = nn.Sequential(_up(trunk, half_up, spec), _up(half_up, full_up, spec))
        self.head = named(conv=_same_size(full_up, spec.out_channels, 7, spec.padding))

    def forward(self, maps: Tensor) -> Tensor:
        return self.before_tanh(maps).tanh()

    def before_tanh(self, maps: Tensor) -> Tensor:
        if self.spec.padding == "reflect" and not self.training:
            # The first norm removes any offset. Without one, its sums keep the detail of a faint picture.
            maps = maps - maps.mean((2, 3), keepdim=True)
        for stage in (self.stem, self.downs, self.blocks, self.ups, self.head):
            maps = stage(maps)
        return maps


class Block(nn.Module):
    def __init__(self, channels: int, inner: int, spec: ResnetSpec) -> None:
        super().__init__()
        self.first = _half_block(channels, inner, spec, nn.ReLU())
        self.second = _half_block(inner, channels, spec)

    def forward(self, maps: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(maps))
        return maps + change


def _same_size(inputs: int, outputs: int, kernel: int, padding: Padding, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, padding_mode=padding, groups=groups)


def _half_block(
    inputs: int, outputs: int, spec: ResnetSpec, activation: nn.Module | None = None
) -> nn.Module:
    if not spec.separable:
        return normed(_same_size(inputs, outputs, 3, spec.padding), activation, affine=spec.affine)
    depthwise = normed(_same_size(inputs, inputs, 3, spec.padding, groups=inputs))
    pointwise = normed(nn.Conv2d(inputs, outputs, 1), activation, affine=spec.affine)
    return named(depthwise=depthwise, **dict(pointwise.named_children()))


def _down(inputs: int, outputs: int, spec: ResnetSpec) -> nn.Module:
    stride = 2 if spec.downsample == "stride" else 1
    conv = nn.Conv2d(inputs, outputs, 3, stride=stride, padding=1, padding_mode=spec.down_padding)
    layers = normed(conv, nn.ReLU(), affine=spec.affine)
    if spec.downsample == "blur":
        # Two 2x2 means make the [1, 2, 1] filter of Zhang (2019), with no weights to store.
        layers.add_module("blur", nn.Sequential(nn.ReflectionPad2d(1), nn.AvgPool2d(2, 1), nn.AvgPool2d(2)))
    return layers


def _up(inputs: int, outputs: int, spec: ResnetSpec) -> nn.Module:
    if spec.upsample == "transpose":
        conv = nn.ConvTranspose2d(inputs, outputs, 3, stride=2, padding=1, output_padding=1)
        return normed(conv, nn.ReLU(), affine=spec.affine)
    smooth = normed(_same_size(inputs, outputs, 3, "zeros"), nn.ReLU(), affine=spec.affine)
    return named(resize=nn.Upsample(scale_factor=2, mode=spec.upsample), **dict(smooth.named_children()))
