"""Declares the shapes in a Scan's body. OpenVINO rejects a convolution whose input has an unknown rank."""

import onnx_ir as ir
from onnx_ir.passes import common

from cyclegan_export.export.passes.ops import is_op


def declare_scan_shapes(model: ir.Model) -> None:
    """Give each scanned input of a body the shape of one slice of the outer input, and propagate it."""
    scans = [node for node in model.graph if is_op(node, "Scan") and "scan_input_axes" not in node.attributes]
    for scan in scans:
        body, first = scan.attributes["body"].as_graph(), -scan.attributes["num_scan_inputs"].as_int()
        for outer, inner in zip(scan.inputs[first:], body.inputs[first:], strict=True):
            if inner.shape is None and outer is not None and outer.shape is not None:
                inner.shape = ir.Shape(outer.shape[1:])
    if scans:
        common.ShapeInferencePass(strict_mode=False)(model)
