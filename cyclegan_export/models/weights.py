"""Building a generator from its spec, and our weights file: safetensors with the card in its metadata."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from cyclegan_export.errors import ModelError
from cyclegan_export.files import atomic
from cyclegan_export.models.card import METADATA_KEY, Card, read_card
from cyclegan_export.models.resnet import Resnet
from cyclegan_export.models.spec import GeneratorSpec, ResnetSpec
from cyclegan_export.models.unet import Unet

Generator = Resnet | Unet
"""A network from [N, C, H, W] in [-1, 1] to the same."""


def build_generator(spec: GeneratorSpec) -> Generator:
    """A generator with PyTorch's default random weights."""
    return Resnet(spec) if isinstance(spec, ResnetSpec) else Unet(spec)


def save_weights(path: Path, weights: Mapping[str, Tensor], card: Card) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    with atomic(path, durable=True) as partial:
        partial.write_bytes(save(tensors, {METADATA_KEY: card.to_json()}))


def check_finite_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    """Raise ModelError if a tensor of the checkpoint at `path` contains NaN or infinity."""
    if names := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
        raise ModelError(
            f"{path} has weights that are not finite, in {len(names)} of {len(weights)} tensors: "
            "its training diverged, or it overflowed in half precision. Use an earlier checkpoint."
        )


def reject_overflow(network: nn.Module, path: Path) -> None:
    """Make `network` raise ModelError on a NaN or infinite activation, which uint8 output would hide."""

    def check_output(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        if not output.isfinite().all():
            raise ModelError(
                f"{path} failed the parity check: its activations overflow in fp32. "
                "Its training diverged. Use an earlier checkpoint."
            )

    for layer in network.modules():
        layer.register_forward_hook(check_output)


def load_generator(path: Path) -> Generator:
    """The generator in one of our weights files: in fp32, on the CPU and in evaluation mode."""
    card = read_card(path)
    if card is None:
        raise ModelError(f"{path} has no cgx model card.")
    with torch.device("meta"):  # Spares the random weights, and the caller's random state.
        generator = build_generator(card.spec)
    try:
        generator.load_state_dict(load_file(path), assign=True)
    except RuntimeError as error:
        raise ModelError(f"The weights in {path} do not fit the {card.spec} on its card: {error}") from error
    return generator.float().eval().requires_grad_(False)
