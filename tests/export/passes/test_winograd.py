from collections import Counter
from functools import partial

import numpy as np
import pytest

from cyclegan_export.export.passes import products, winograd
from cyclegan_export.export.passes.winograd import LEAST_CHANNELS, STRIDED_TILES, use_winograd

C = LEAST_CHANNELS["fp32"]
# Smaller than a tile, whole tiles, and seeded sizes whose last tiles reach past the edges.
SIZES = [(1, 2, 3), (2, 8, 16), *np.random.default_rng(0).integers((1, 3, 3), (4, 30, 30), (8, 3))]
CONSTANTS = {
    "pads": [0, 0, 1, 1] * 2,
    "w": (C, C, 3, 3),
    "widen": (C + 5, C, 3, 3),
    "narrow": (C, C + 5, 3, 3),
    "b": (C,),
    "scale": (C,),
    "shift": (C,),
}
SAME = "Conv <pads = [1, 1, 1, 1]>"
STRIDED = "<pads = [1, 1, 1, 1], strides = [2, 2]>"


@pytest.fixture(params=[4, 8])
def operators(request, rewritten):
    """Counts the operators that are left once the pass has been seen to keep the output."""
    tile = request.param
    apply = partial(use_winograd, tile=tile)

    def count(nodes, sizes=SIZES, **constants):
        tolerance = {4: 1e-4, 8: 3e-3}[tile]
        result = rewritten(apply, nodes, C, sizes, tolerance, **CONSTANTS | constants)
        return Counter(node.op_type for node in result)

    return count


@pytest.mark.parametrize("mode", ["reflect", "edge", "constant"])
def test_a_residual_block_stays_in_tiles_from_end_to_end(operators, mode):
    found = operators(f"""
        p = Pad <mode = "{mode}"> (x, pads)  c = Conv(p, widen)  r = Relu(c)
        q = Pad <mode = "{mode}"> (r, pads)  d = Conv(q, narrow)
        n = InstanceNormalization <epsilon = 0.01> (d, scale, shift)
        y = Add(x, n)
    """)
    assert not found.keys() & {"Conv", "Pad", "InstanceNormalization"}
    assert found["Transpose"] == 2


def test_a_convolution_with_its_own_padding_and_a_bias(operators):
    found = operators(f"c = {SAME} (x, w, b)  y = LeakyRelu <alpha = 0.3> (c)", [(1, 1, 1), *SIZES])
    assert "Conv" not in found


def test_other_operators_get_plain_maps_on_the_way(operators):
    found = operators(f"c = {SAME} (x, w)  t = Tanh(c)  d = {SAME} (t, w)  y = Add(c, d)")
    assert (found["Conv"], found["Tanh"]) == (0, 1)


def test_a_sum_of_maps_of_different_sizes_still_broadcasts(operators):
    found = operators(f"c = {SAME} (x, w)  g = GlobalMaxPool(x)  d = {SAME} (g, w)  y = Add(c, d)")
    assert "Conv" not in found


@pytest.mark.parametrize("tile", sorted({1, *STRIDED_TILES.values()}))
def test_a_unets_level_stays_in_tiles_and_takes_odd_sizes(rewritten, monkeypatch, tile):
    monkeypatch.setattr(winograd, "STRIDED_TILES", dict.fromkeys(range(3), tile))
    nodes = f"""
        skip = Conv {STRIDED} (x, first, b)  d = Conv {STRIDED} (skip, down)  r = Relu(d)
        u = ConvTranspose {STRIDED} (r, up)  n = InstanceNormalization(u, b, b)
        both = Concat <axis = 1> (skip, n)  y = ConvTranspose {STRIDED} (both, last, b)
    """
    shapes = {"first": (C, C), "down": (C + 5, C), "up": (C + 5, C), "last": (2 * C, C)}
    weights = {name: (*shape, 4, 4) for name, shape in shapes.items()}
    sizes = [(1, 4, 5), (2, 16, 32), (3, 17, 9), (1, 21, 44)]
    found = rewritten(partial(use_winograd, tile=4, strided="all"), nodes, C, sizes, b=(C,), **weights)
    counts = Counter(node.op_type for node in found)
    assert (counts["Conv"], counts["ConvTranspose"], counts["Transpose"]) == (
        0,
        0,
        2 + 2,
    )  # Ends, and indices.


def test_a_short_job_rewrites_only_the_levels_from_the_fifth_halving(rewritten):
    nodes = f"""
        fourth = Conv {STRIDED} (x, w)  fifth = Conv {STRIDED} (fourth, w)
        back = ConvTranspose {STRIDED} (fifth, w)  y = ConvTranspose {STRIDED} (back, w)
    """
    tune = partial(use_winograd, tile=4, strided="deep", depth=3)
    counts = Counter(
        node.op_type for node in rewritten(tune, nodes, C, [(1, 4, 4), (2, 12, 8)], w=(C, C, 4, 4))
    )
    assert (counts["Conv"], counts["ConvTranspose"], counts["Einsum"]) == (1, 1, 2)


def test_a_deep_level_multiplies_with_its_weights_on_the_left(rewritten, monkeypatch):
    monkeypatch.setattr(products, "DEEP_CHANNELS", C)
    nodes = f"d = Conv {STRIDED} (x, w)  y = ConvTranspose {STRIDED} (d, w)"
    sizes = [(1, 4, 5), (3, 17, 9)]
    found = rewritten(partial(use_winograd, tile=4, strided="all"), nodes, C, sizes, w=(C + 5, C, 4, 4))
    uses = [use for node in found if node.op_type == "Einsum" for use in node.outputs[0].uses()]
    assert [use.idx for use in uses] == [0, 0]


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("y = Conv(x, w)", {}),
        (f"y = Conv {STRIDED} (x, w)", {"w": (C, C, 4, 4)}),
        ("y = Conv <pads = [1, 1, 0, 0]> (x, w)", {}),
        ("y = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)", {}),
        ("y = Conv <pads = [1, 1, 1, 1], dilations = [2, 2]> (x, w)", {}),
        ("y = Conv <pads = [1, 1, 1, 1], group = 2> (x, w)", {"w": (2 * C, C // 2, 3, 3)}),
        ('p = Pad(x, pads)  y = Conv <auto_pad = "SAME_UPPER"> (p, w)', {}),
        ("p = Pad(x, pads, fill)  y = Conv(p, w)", {"fill": np.float32(0.5)}),
        ("p = Pad(x, pads)  y = Conv(p, w)", {"pads": [0, 0, 0, 1, 0, 0, 2, 1]}),
        (f"y = {SAME} (x, w)", {"w": (8, C, 3, 3)}),
    ],
)
def test_what_does_not_match_or_would_not_gain_is_left(operators, nodes, constants):
    assert operators(nodes, [(1, 9, 14)], **constants)["Conv"] == 1


@pytest.mark.parametrize("more", ["output_padding = [1, 1]", "output_shape = [18, 28]", "group = 2"])
def test_another_kind_of_transposed_convolution_is_left(rewritten, more):
    nodes = f"y = ConvTranspose <pads = [1, 1, 1, 1], strides = [2, 2], {more}> (x, w)"
    (node,) = rewritten(partial(use_winograd, tile=4, strided="all"), nodes, C, w=(C, C, 4, 4))
    assert node.op_type == "ConvTranspose"
