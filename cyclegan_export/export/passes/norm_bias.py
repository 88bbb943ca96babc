"""InstanceNorm subtracts each channel's mean, so a bias just before it has no effect."""

import onnx_ir as ir

from cyclegan_export.export.passes.ops import argument, is_op


def drop_bias_before_norm(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        if not is_op(node, "Conv", "ConvTranspose") or argument(node, 2) is None:
            continue
        result = node.outputs[0]
        only_normed = all(is_op(user, "InstanceNormalization") for user in result.consumers())
        if only_normed and not result.is_graph_output():
            node.replace_input_with(2, None)
