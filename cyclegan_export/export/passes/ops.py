"""Reading and writing graph nodes in few words."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]
Operand = ir.Value | Array | float | Sequence[int]


class Operator(Protocol):
    def __call__(self, *inputs: Operand, **attributes: Any) -> ir.Value: ...


class Ops:
    """Adds nodes just before `anchor`: `op.Add(x, 1)`. Numbers become int64 or `float_type` constants."""

    def __init__(self, anchor: ir.Node, float_type: ir.DataType = ir.DataType.FLOAT) -> None:
        self.anchor, self.float_type = anchor, float_type

    def __getattr__(self, op_type: str) -> Operator:
        def add(*inputs: Operand, **attributes: Any) -> ir.Value:
            node = ir.node(op_type, [self.make_value(operand) for operand in inputs], attributes)
            self.anchor.prepend(node)
            return node.outputs[0]

        return add

    def replace_anchor(self, result: ir.Value) -> None:
        """Give `result` to all who use the anchor's output. The anchor stays until dead nodes are swept."""
        old = self.anchor.outputs[0]
        result.type, result.shape = old.type, old.shape
        result.name, old.name = old.name, result.name
        ir.convenience.replace_all_uses_with(old, result, replace_graph_outputs=True)

    def make_value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand)
        dtype = self.float_type.numpy() if array.dtype.kind == "f" else np.int64
        return self.Constant(value=ir.tensor(np.asarray(array, dtype, order="C")))


def build_subgraph(build: Callable[[Ops], ir.Value]) -> ir.Graph:
    """A branch for an If node, whose one output is the float32 result of `build`."""
    anchor = ir.node("Identity", [])
    graph = ir.Graph([], [], nodes=[anchor], name="branch")
    graph.outputs.append(result := build(Ops(anchor)))
    result.dtype = ir.DataType.FLOAT
    graph.remove(anchor)
    return graph


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether `node` is one of these standard operators."""
    return node is not None and node.domain == "" and node.op_type in op_types


def argument(node: ir.Node, index: int) -> ir.Value | None:
    """An input that the node may have left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> Array | None:
    """The content of a value that is known before the graph runs."""
    tensor = ir.convenience.get_const_tensor(value) if value is not None else None
    return None if tensor is None else tensor.numpy()


def is_zero(value: ir.Value | None) -> bool:
    """Whether `value` is a constant whose elements are all zero."""
    array = constant(value)
    return array is not None and not array.any()
