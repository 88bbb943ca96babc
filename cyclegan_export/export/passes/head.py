"""The head: a large kernel with so few output channels that most vector lanes would idle."""

import numpy as np
import onnx_ir as ir

from cyclegan_export.export.passes.convolution import match_convolution
from cyclegan_export.export.passes.ops import Ops

LANES = 8
LEAST_KERNEL = 5


def split_head(graph: ir.Graph) -> None:
    """Give each row of the kernel its own output channels, then shift each into place and add them up.

    A 7x7 with 3 outputs becomes a 1x7 with 21, then a depthwise 7x1 and a 1x1 whose weights are 0 or 1.
    """
    for node in graph:
        conv = match_convolution(node)
        if conv is None or conv.transposed or conv.stride != 1 or conv.kernel < LEAST_KERNEL:
            continue
        outputs, inputs, kernel, _ = conv.weights.shape
        if outputs > LANES // 2 or inputs < LANES:
            continue
        rows = conv.weights.swapaxes(1, 2).reshape(outputs * kernel, inputs, 1, kernel)
        shifts = np.tile(np.eye(kernel), (outputs, 1))[:, None, :, None]
        sums = np.eye(outputs).repeat(kernel, axis=1)[:, :, None, None]
        # ONNX Runtime keeps its fast kernel for channel counts that fill whole vectors.
        spare = -len(rows) % LANES
        rows, shifts = (np.pad(each, [(0, spare), (0, 0), (0, 0), (0, 0)]) for each in (rows, shifts))
        sums = np.pad(sums, [(0, 0), (0, spare), (0, 0), (0, 0)])

        op, source = Ops(node), node.inputs[0]
        assert source is not None
        margin = node.attributes.get_ints("pads", [0])[0]
        by_row = op.Conv(source, rows, pads=[0, margin] * 2)
        shifted = op.Conv(by_row, shifts, group=len(rows), pads=[margin, 0] * 2)
        bias = [] if conv.bias is None else [conv.bias]
        op.replace_anchor(op.Conv(shifted, sums, *bias))
