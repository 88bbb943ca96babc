"""A stage's graph, run by torch. It knows the operators that our own networks export to."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import onnx
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from cyclegan_export.backends.cuda.backend import queueing_lock
from cyclegan_export.backends.devices import convert_memory_errors, working_on
from cyclegan_export.export.passes.ops import constant
from cyclegan_export.pieces.stages import Array


def _conv(maps: Tensor, weights: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    return F.conv2d(maps, weights, bias, given["strides"], given["pads"][:2], groups=given["group"])


def _conv_transpose(maps: Tensor, weights: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    return F.conv_transpose2d(
        maps, weights, bias, given["strides"], given["pads"][:2], given["output_padding"]
    )


def _pad(maps: Tensor, pads: Sequence[int], mode: str) -> Tensor:
    return F.pad(maps, [pads[3], pads[7], pads[2], pads[6]], mode)


def _resize(maps: Tensor, _: None, scales: Tensor, mode: str, **given: Any) -> Tensor:
    return F.interpolate(maps, scale_factor=float(scales[2]), mode=mode.replace("linear", "bilinear"))


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "AveragePool": lambda maps, kernel_shape, strides, **_: F.avg_pool2d(maps, kernel_shape, strides),
    "Cast": lambda maps, to: maps.to(getattr(torch, ir.DataType(to).numpy().name)),
    "Clip": torch.clamp,
    "Concat": lambda *maps, axis: torch.cat(maps, axis),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Div": torch.div,
    "Identity": lambda maps: maps,
    "LeakyRelu": lambda maps, alpha: F.leaky_relu(maps, alpha),
    "Mul": torch.mul,
    "Pad": _pad,
    "Relu": torch.relu,
    "Resize": _resize,
    "Round": torch.round,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda maps, perm: maps.permute(perm),
}


class TorchStage:
    def __init__(self, graph: bytes, device: str) -> None:
        self.graph = ir.from_proto(onnx.load_from_string(graph)).graph
        self.device = torch.device(device)
        self.nodes = [node for node in self.graph if node.op_type != "Constant"]
        self.last_users = {value: node for node in self.nodes for value in node.inputs}
        self.constants: dict[ir.Value | None, Any] = {None: None}
        for value in self.last_users:
            if (array := constant(value)) is not None:
                is_float = array.dtype.kind == "f"
                self.constants[value] = torch.tensor(array, device=device) if is_float else array.tolist()

    def __call__(self, inputs: dict[str, Array]) -> list[Array]:
        with convert_memory_errors(self.device):
            with queueing_lock if self.device.type == "cuda" else nullcontext(), working_on(self.device):
                results = self._evaluate(inputs)
                if self.device.type == "mps":  # Its copies must also happen under its lock.
                    results = [result.cpu() for result in results]
            return [result.contiguous().cpu().numpy() for result in results]

    def _evaluate(self, inputs: dict[str, Array]) -> list[Tensor]:
        given = {v: torch.from_numpy(inputs[str(v.name)]).to(self.device) for v in self.graph.inputs}
        values = self.constants | given
        for node in self.nodes:
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            values[node.outputs[0]] = OPERATORS[node.op_type](*(values[v] for v in node.inputs), **attributes)
            for value in set(filter(None, node.inputs)):
                if self.last_users[value] is node and not value.is_graph_output():
                    del values[value]
        return [values[value] for value in self.graph.outputs]
