import pytest

from cyclegan_export.export.passes.head import split_head


def kernels(nodes):
    return [
        node.inputs[1].producer().attributes["value"].value.shape[2:]
        for node in nodes
        if node.op_type == "Conv"
    ]


@pytest.mark.parametrize(("outputs", "kernel"), [(3, 7), (1, 7), (4, 9)])
@pytest.mark.parametrize(
    "nodes",
    [
        'p = Pad <mode = "reflect"> (x, pads)  y = Conv(p, w, b)',
        "y = Conv <pads = [3, 3, 3, 3]> (x, w, b)",
        "y = Conv <pads = [3, 3, 3, 3]> (x, w)",
    ],
)
def test_the_head_becomes_a_row_a_shift_and_a_sum(rewritten, nodes, outputs, kernel):
    constants = {"w": (outputs, 12, kernel, kernel), "b": (outputs,), "pads": [0, 0, 3, 3] * 2}
    result = rewritten(split_head, nodes, 12, [(1, 4, 4), (2, 9, 14)], **constants)
    assert kernels(result) == [(1, kernel), (kernel, 1), (1, 1)]


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [("", (16, 12, 7, 7)), ("", (3, 12, 3, 3)), ("<strides = [2, 2]>", (3, 12, 7, 7))],
)
def test_other_convolutions_are_left(rewritten, attributes, weights):
    assert len(rewritten(split_head, f"y = Conv {attributes} (x, w)", 12, w=weights)) == 1
