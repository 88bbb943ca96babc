"""Discriminators that judge the maps of a frozen ResNet-18, after Projected GAN (Sauer et al., 2021).

They need not learn to see first, so a generator gets useful gradients from its first minutes.
"""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from cyclegan_export.errors import ModelError
from cyclegan_export.models.downloads import check_download
from cyclegan_export.models.layers import LEAK
from cyclegan_export.quality.features import IMAGENET_DEVIATION, IMAGENET_MEAN

WIDTHS = 64, 128, 256, 512
JUDGE_WIDTH = 128
LEAST_DEVIATION = 0.1
"""As a share of its stage's, so that a channel that is nearly always zero is not magnified without end."""


class Standardise(nn.Module):
    """Subtracts a mean and divides by a deviation, channel by channel."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean[:, None, None])
        self.register_buffer("deviation", deviation[:, None, None])

    def forward(self, maps: Tensor) -> Tensor:
        return ((maps - self.mean) / self.deviation).to(maps.dtype)


class FrozenResnet(nn.Module):
    """The four stages' maps of pictures in [-1, 1]. Its weights are random until `load`."""

    def __init__(self) -> None:
        from torchvision.models import resnet18
        from torchvision.ops import FrozenBatchNorm2d

        super().__init__()
        self.colours = Standardise(2 * torch.tensor(IMAGENET_MEAN) - 1, 2 * torch.tensor(IMAGENET_DEVIATION))
        self.resnet = resnet18(norm_layer=FrozenBatchNorm2d).requires_grad_(False)
        del self.resnet.fc
        self.scales = nn.ModuleList(Standardise(torch.zeros(width), torch.ones(width)) for width in WIDTHS)

    def forward(self, pictures: Tensor) -> list[Tensor]:
        return [scale(maps) for scale, maps in zip(self.scales, self._stages(pictures), strict=True)]

    def _stages(self, pictures: Tensor) -> list[Tensor]:
        net = self.resnet
        stages = [net.maxpool(net.bn1(net.conv1(self.colours(pictures))).relu())]
        for layer in (net.layer1, net.layer2, net.layer3, net.layer4):
            stages.append(layer(stages[-1]))
        return stages[1:]

    @torch.no_grad()
    def load(self, weights: dict[str, Tensor], samples: list[Tensor]) -> None:
        """Take the weights, and scale each channel by its spread over some batches of pictures."""
        self.resnet.load_state_dict(weights)
        for scale, *batches in zip(self.scales, *map(self._stages, samples), strict=True):
            maps = torch.cat(batches)
            deviation, mean = torch.std_mean(maps, dim=(0, 2, 3))
            deviation = (deviation + LEAST_DEVIATION * maps.std()).clamp(min=torch.finfo().eps)
            scale.load_state_dict(Standardise(mean, deviation).state_dict())


def read_weights(path: Path) -> dict[str, Tensor]:
    """A ResNet-18's, under the names that torchvision and timm share."""
    advice = (
        "For discriminator_features, download model.safetensors from timm/resnet18.a1_in1k on Hugging Face."
    )
    if not path.is_file():
        raise ModelError(f"There is no file {path}. {advice}")
    check_download(path)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in FrozenResnet().resnet.state_dict().items()}
    refusal = ModelError(f"{path} is no ResNet-18 in safetensors. {advice}")
    try:
        found = load_file(path)
    except SafetensorError as error:
        raise refusal from error
    unused = re.compile(r"^fc\.|\.num_batches_tracked$")
    if {name: tensor.shape for name, tensor in found.items() if not unused.search(name)} != shapes:
        raise refusal
    return {name: found[name] for name in shapes}


def build_judges() -> nn.ModuleList:
    """For each stage, a network from its maps to a map of scores. The early ones halve their large maps."""

    def judge(*hidden: nn.Conv2d) -> nn.Sequential:
        layers = [layer for conv in hidden for layer in (spectral_norm(conv), nn.LeakyReLU(LEAK))]
        return nn.Sequential(*layers, spectral_norm(nn.Conv2d(JUDGE_WIDTH, 1, 1)))

    def halving(inputs: int, outputs: int = JUDGE_WIDTH) -> nn.Conv2d:
        return nn.Conv2d(inputs, outputs, 4, stride=2, padding=1)

    def mixing() -> nn.Conv2d:
        return nn.Conv2d(JUDGE_WIDTH, JUDGE_WIDTH, 3, padding=1)

    first, second, *late = WIDTHS
    early = judge(halving(first, first), halving(first)), judge(halving(second), mixing())
    return nn.ModuleList([*early, *(judge(nn.Conv2d(width, JUDGE_WIDTH, 1), mixing()) for width in late)])
