"""A graph as two files, so that a runtime maps its weights into memory instead of parsing them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from cyclegan_export.export.passes.ops import Array, constant, is_op

# Smaller constants stay in the graph, where shape inference can read them.
LEAST_BYTES = 1 << 16
ALIGNMENT = 64
WEIGHT_TYPES = ir.DataType.FLOAT, ir.DataType.BFLOAT16


class MappedGraph:
    """Takes over `model`. The place of each weight follows from the model alone."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        for node in model.graph:
            _fold_einsum(node)
            _fold_narrowing(node)
        common.RemoveUnusedNodesPass()(model)
        common.LiftConstantsToInitializersPass(size_limit=LEAST_BYTES // 4)(model)

    def save_weights(self, path: Path) -> None:
        with path.open("wb") as file:
            for _, tensor, offset in self._places():
                file.seek(offset)
                file.write(np.ascontiguousarray(tensor.numpy()).view(np.uint8).data)

    def save_graph(self, path: Path, weights_name: str) -> None:
        """The graph will look for a file of that name beside itself."""
        for value, tensor, offset in list(self._places()):
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(
                weights_name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=str(value.name)
            )
        ir.save(self._model, path)

    def _places(self) -> Iterator[tuple[ir.Value, ir.TensorProtocol, int]]:
        offset = 0
        for value in self._model.graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and tensor.dtype in WEIGHT_TYPES and tensor.nbytes >= LEAST_BYTES:
                yield value, tensor, offset
                offset += tensor.nbytes + -tensor.nbytes % ALIGNMENT


def _fold_einsum(node: ir.Node) -> None:
    """Winograd's weights are many times the size of the taps, so each is computed only as it is written."""
    result = node.outputs[0]
    if not is_op(node, "Einsum") or result.shape is None:
        return
    operands = [array for value in node.inputs if (array := constant(value)) is not None]
    if len(operands) == len(node.inputs) and result.shape.is_static():
        compute = partial(_einsum, str(node.attributes.get_string("equation")), operands)
        _replace(node, ir.LazyTensor(compute, ir.DataType.from_numpy(operands[0].dtype), result.shape))


def _fold_narrowing(node: ir.Node) -> None:
    source, narrow = node.inputs[0] if is_op(node, "Cast") else None, ir.DataType.BFLOAT16
    if source is None or node.attributes.get_int("to") != narrow:
        return
    if (wide := ir.convenience.get_const_tensor(source)) is not None:
        shape = ir.Shape(wide.shape.numpy())
        _replace(node, ir.LazyTensor(lambda: ir.tensor(wide.numpy().astype(narrow.numpy())), narrow, shape))


def _replace(node: ir.Node, tensor: ir.TensorProtocol) -> None:
    assert node.graph is not None
    folded = ir.Value(name=f"{node.outputs[0].name}.folded", const_value=tensor)
    node.graph.register_initializer(folded)
    node.outputs[0].replace_all_uses_with(folded)


def _einsum(equation: str, operands: list[Array]) -> ir.TensorProtocol:
    return ir.tensor(np.einsum(equation, *operands, optimize=True))
