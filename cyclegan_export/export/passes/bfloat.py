"""Products with a constant, in bf16. OpenVINO's hint alone leaves these in fp32, at half the rate."""

import onnx_ir as ir

from cyclegan_export.export.passes.ops import Ops, is_op


def narrow_products(graph: ir.Graph) -> None:
    """Those that the other passes wrote, with a matrix of theirs or with weights still to be folded."""
    for node in graph:
        operands = [value for value in node.inputs if value is not None]
        if is_op(node, "MatMul") and any(is_op(each.producer(), "Constant", "Einsum") for each in operands):
            op = Ops(node)
            product = op.MatMul(*(op.Cast(value, to=ir.DataType.BFLOAT16) for value in operands))
            op.replace_anchor(op.Cast(product, to=ir.DataType.FLOAT))
