"""Architectures as plain data. Nothing here imports torch."""

from dataclasses import dataclass
from typing import ClassVar, Literal

Padding = Literal["reflect", "zeros"]


@dataclass(frozen=True, kw_only=True)
class ResnetSpec:
    """A 7x7 stem, two halvings, residual blocks, two doublings and a 7x7 head (Johnson et al., 2016)."""

    kind: ClassVar[str] = "resnet"
    size_multiple: ClassVar[int] = 4
    # Reflection and InstanceNorm both need more than one pixel in the trunk.
    least_size: ClassVar[int] = 8

    in_channels: int = 3
    out_channels: int = 3
    width: int = 64
    blocks: int = 9
    padding: Padding = "reflect"
    """Of the stem, the blocks and the head."""
    down_padding: Padding = "zeros"
    downsample: Literal["stride", "blur"] = "stride"
    upsample: Literal["transpose", "nearest", "bilinear"] = "transpose"
    affine: bool = False
    """Whether the norms learn a scale and a shift."""
    separable: bool = False
    """Whether each convolution in a block is a depthwise one, a norm and a 1x1."""
    widths: tuple[int, ...] = ()
    """`layer_widths` of a pruned network, where they do not follow from `width`."""

    @property
    def layer_widths(self) -> tuple[int, ...]:
        """The channels after the stem, after each halving, inside each block and after each doubling."""
        return self.widths or tuple(self.width * n for n in (1, 2, 4, *[4] * self.blocks, 2, 1))

    def __str__(self) -> str:
        return f"{'separable ' if self.separable else ''}ResNet {self.blocks} x {self.width}"


@dataclass(frozen=True, kw_only=True)
class UnetSpec:
    """An encoder of `levels` halvings and a decoder with a skip at each (Isola et al., 2017)."""

    kind: ClassVar[str] = "unet"

    in_channels: int = 3
    out_channels: int = 3
    width: int = 64
    levels: int = 7
    affine: bool = False
    """Whether the norms learn a scale and a shift."""

    @property
    def size_multiple(self) -> int:
        return 1 << self.levels

    @property
    def least_size(self) -> int:
        return self.size_multiple

    def __str__(self) -> str:
        return f"U-Net {self.levels} x {self.width}"


@dataclass(frozen=True, kw_only=True)
class PatchGanSpec:
    """A discriminator that scores overlapping patches: 70x70 ones with three halvings."""

    channels: int = 3
    width: int = 64
    halvings: int = 3
    norm: Literal["instance", "spectral"] = "instance"


GeneratorSpec = ResnetSpec | UnetSpec
GENERATOR_SPECS: dict[str, type[GeneratorSpec]] = {spec.kind: spec for spec in (ResnetSpec, UnetSpec)}
