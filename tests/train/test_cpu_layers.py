from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

from cyclegan_export.models.card import DIRECTIONS
from cyclegan_export.models.weights import build_generator
from cyclegan_export.train import small_maps, winograd
from cyclegan_export.train.cpu_layers import doubled, use_cpu_layers
from cyclegan_export.train.objective import Discriminators, Generators
from cyclegan_export.train.recipe import Recipe

LAYERS = {
    "3x3": partial(nn.Conv2d, 48, 32, 3, padding=1),
    "3x3 reflected": partial(nn.Conv2d, 48, 32, 3, padding=1, padding_mode="reflect", bias=False),
    "4x4": partial(nn.Conv2d, 45, 7, 4, padding=1),
    "3x3 halving": partial(nn.Conv2d, 48, 32, 3, 2, 1),
    "3x3 halving reflected": partial(nn.Conv2d, 48, 32, 3, 2, 1, padding_mode="reflect"),
    "4x4 halving": partial(nn.Conv2d, 48, 32, 4, 2, 1),
    "3x3 doubling": partial(nn.ConvTranspose2d, 48, 32, 3, 2, 1, output_padding=1),
    "4x4 doubling": partial(nn.ConvTranspose2d, 48, 32, 4, 2, 1),
    "stem": partial(nn.Conv2d, 3, 8, 7, padding=3),
    "head": partial(nn.Conv2d, 8, 1, 7, padding=3),
    "thin at both ends": partial(nn.Conv2d, 3, 2, 7, padding=3),
}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    for limit in ("LEAST_CHANNELS", "LEAST_TILES", "LEAST_MULTIPLICATIONS_SAVED"):
        monkeypatch.setattr(winograd, limit, -float("inf"))
    monkeypatch.setattr(small_maps, "LEAST_CHANNELS", 0)
    torch.manual_seed(0)


def values_and_gradients(layer, maps):
    result = layer(maps.requires_grad_())
    pull = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return result, *torch.autograd.grad(result, [maps, *layer.parameters()], pull.to(result.dtype))


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "fp32") for name in LAYERS), ("4x4 halving", "bf16"), ("4x4 doubling", "bf16")],
)
@pytest.mark.parametrize("sides", [(16, 24), (2, 2), (4, 3), (7, 13)])
def test_a_layer_keeps_its_values_and_gradients(name, precision, sides):
    """Without autocast, so that bf16's ways are held to fp32's tolerance too."""
    fast = LAYERS[name]()
    plain, maps = deepcopy(fast).double(), torch.randn(2, fast.in_channels, *sides)
    use_cpu_layers(network := nn.Sequential(fast), precision, compiled=True)
    assert "forward" in vars(fast)
    results = values_and_gradients(network, maps), values_and_gradients(plain, maps.detach().double())
    for ours, expected in zip(*results, strict=True):
        assert ours.shape == expected.shape
        assert (ours - expected).norm() < 1e-5 * expected.norm()


def test_a_unet_in_bf16_is_traced_whole_and_stays_near_fp32(tiny):
    recipe = Recipe.from_settings(tiny | {"generator": "unet", "levels": 4})
    fast, maps = build_generator(recipe.generator_spec("ab")), torch.randn(2, 3, 16, 16)
    expected = fast(maps)
    use_cpu_layers(fast, "bf16", compiled=True)
    with torch.autocast("cpu", torch.bfloat16):
        result = torch.compile(fast, backend="eager", fullgraph=True)(maps)
    assert result.dtype == torch.bfloat16
    assert (result - expected).norm() < 0.03 * expected.norm()


def test_a_bilinear_doubling_keeps_its_values_and_gradient():
    fast, plain = (nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear")) for _ in range(2))
    use_cpu_layers(fast, "fp32", compiled=True)
    assert "forward" in vars(fast[0])
    maps = torch.randn(2, 8, 5, 7)
    torch.testing.assert_close(values_and_gradients(fast, maps), values_and_gradients(plain, maps))


@pytest.mark.parametrize("threads", [2, 5])
def test_overlapping_windows_add_up_alike_on_any_number_of_threads(threads):
    points, matrix, before = torch.randn(36, 24, 48), torch.randn(6, 6), torch.get_num_threads()
    results = []
    try:
        for count in (1, threads):
            torch.set_num_threads(count)
            maps = winograd.to_maps(points, matrix, [3, 4, 4, 1, 1, 1], [2, 48, 12, 16])
            results.append(winograd.to_points(maps, matrix, [3, 4, 4, 1, 1, 1]))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "settings", [{"blocks": 1, "discriminator_norm": "spectral"}, {"generator": "unet", "levels": 3}]
)
def test_whole_networks_keep_their_gradients_and_their_state(tiny, settings):
    recipe = Recipe.from_settings(
        tiny | {"width": 16, "discriminator_width": 16, "augment": False} | settings
    )
    fast = Generators(*map(recipe.generator_spec, DIRECTIONS), recipe), Discriminators(recipe)
    plain, real = [deepcopy(part) for part in fast], torch.rand(2, 2, 3, 16, 16)
    for part in fast:
        use_cpu_layers(part, "fp32", compiled=True)

    def outcome(generators, discriminators, real):
        fake, terms = generators(dict(zip("ab", real, strict=True)))
        scores = discriminators(fake, None)
        (sum(terms.values()) + torch.cat(scores["a"] + scores["b"]).square().mean()).backward()
        both = nn.ModuleList([generators, discriminators])
        return both.state_dict(), torch.cat([weight.grad.flatten() for weight in both.parameters()])

    (state, gradient), (plain_state, expected) = outcome(*fast, real), outcome(*plain, real)
    torch.testing.assert_close(state, plain_state, atol=1e-5, rtol=0)
    assert (gradient - expected).norm() < 1e-3 * expected.norm()


def test_the_transforms_tell_the_compiler_their_true_layouts():
    maps, matrix, grid = torch.randn(2, 5, 12, 16), torch.randn(6, 6), [3, 4, 4, 1, 1, 1]
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(winograd.to_points, (maps, matrix, grid), test_utils=checks)
    points = winograd.to_points(maps, matrix, grid)
    torch.library.opcheck(winograd.to_maps, (points, matrix, grid, [*maps.shape]), test_utils=checks)
    torch.library.opcheck(doubled, (maps,), test_utils=checks)
