"""How far down a network each node lies."""

from collections import defaultdict

import onnx_ir as ir

# These may enlarge maps by any factor, so what follows them counts as full size.
RESHAPING = ("Resize", "DepthToSpace", "Reshape", "Expand", "Tile")


def node_depths(graph: ir.Graph, start: int = 0) -> dict[ir.Node, int]:
    """For each node, how often convolutions have halved the smaller of its input and output.

    `start` is how often the graph's input has been halved already.
    """
    halvings: dict[ir.Node | None, int] = defaultdict(lambda: start)
    depths = {}
    for node in graph:
        before = halvings[node.inputs[0].producer()] if node.inputs and node.inputs[0] else start
        match node.op_type, set(node.attributes.get_ints("strides", [1])):
            case "Conv", strides if strides == {2}:
                halvings[node] = before + 1
            case "ConvTranspose", strides if strides != {1}:
                halvings[node] = before - 1 if strides == {2} else 0
            case operator, _:
                halvings[node] = 0 if operator in RESHAPING else before
        depths[node] = max(before, halvings[node])
    return depths
