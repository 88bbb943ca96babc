import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cyclegan_export.backends.torch_backend import TorchBackend
from cyclegan_export.errors import ModelError
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.card import Card, read_card
from cyclegan_export.models.patchgan import build_discriminator
from cyclegan_export.models.spec import PatchGanSpec, ResnetSpec, UnetSpec
from cyclegan_export.models.weights import build_generator, load_generator


@pytest.mark.parametrize(
    ("spec", "published"),
    [
        (ResnetSpec(blocks=6), 7_837_699),
        (ResnetSpec(blocks=9), 11_378_179),
        (UnetSpec(levels=7), 41_825_667),
        (UnetSpec(levels=8), 54_409_603),
        (PatchGanSpec(), 2_764_737),
    ],
)
def test_sizes_are_the_published_ones_less_the_biases_before_norms(spec, published):
    with torch.device("meta"):
        network = build_discriminator(spec) if isinstance(spec, PatchGanSpec) else build_generator(spec)
    dropped = sum(m.num_features for m in network.modules() if isinstance(m, torch.nn.InstanceNorm2d))
    assert sum(p.numel() for p in network.parameters()) + dropped == published


def test_a_patchgan_score_sees_70_by_70_pixels():
    picture = torch.randn(1, 3, 160, 160, requires_grad=True)
    build_discriminator(PatchGanSpec(width=8, norm="spectral"))(picture)[0, 0, 9, 9].backward()
    seen = picture.grad.abs().sum((0, 1)) > 0
    assert (seen.any(0).sum(), seen.any(1).sum()) == (70, 70)


def test_the_card_comes_back_from_the_file(make_weights):
    spec = ResnetSpec(in_channels=1, width=4, blocks=1, padding="zeros", upsample="nearest")
    facts = {
        "scale": Scale(96, "width"),
        "value_range": (0, 4095),
        "output_range": (1, 9),
        "origin": {"step": 3},
    }
    assert read_card(make_weights(spec, **facts)) == Card(spec, **facts)


@pytest.mark.parametrize(
    "card", ['{"format_version": 999}', '{"format_version": 1, "spec": {"kind": "new"}}']
)
def test_a_later_format_or_network_is_refused(card):
    with pytest.raises(ModelError, match="Upgrade cgx"):
        Card.from_json(card)


def test_a_missing_weight_is_refused(small_resnet, tmp_path):
    weights = load_file(small_resnet)
    del weights["head.conv.bias"]
    save_file(weights, tmp_path / "cut.safetensors", {"cgx": read_card(small_resnet).to_json()})
    with pytest.raises(ModelError, match=r"head\.conv\.bias"):
        load_generator(tmp_path / "cut.safetensors")


@pytest.mark.parametrize("model", ["small_resnet", "small_unet"])
@pytest.mark.parametrize(("height", "width"), [(1, 9), (7, 3), (33, 50), (32, 32)])
def test_the_pixel_contract_pads_with_the_edge_and_rounds(request, model, height, width):
    weights = request.getfixturevalue(model)
    pixels = np.random.default_rng(0).integers(0, 256, (2, height, width, 3), dtype=np.uint8)
    multiple = 4 if model == "small_resnet" else 8
    margins = [(0, max(8 - side, -side % multiple)) for side in (height, width)]
    padded = np.pad(pixels, [(0, 0), *margins, (0, 0)], mode="edge").transpose(0, 3, 1, 2)
    maps = load_generator(weights)(torch.tensor(padded / 127.5 - 1).float()).numpy()
    exact = (maps[:, :, :height, :width].transpose(0, 2, 3, 1) + 1) * 127.5
    assert np.abs(TorchBackend(weights)(pixels) - exact).max() < 0.52
