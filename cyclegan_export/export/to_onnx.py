"""From a weights file to the portable ONNX graph."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from cyclegan_export import __version__
from cyclegan_export.export.profile import Io
from cyclegan_export.files import atomic
from cyclegan_export.models.card import METADATA_KEY, read_card
from cyclegan_export.models.pixels import AnySize, PixelContract
from cyclegan_export.models.weights import load_generator

# From opset 19 on, many releases of ONNX Runtime run Pad on the CPU even in a CUDA session.
OPSET = 18

# The tracer, the log level and the warning filters are all the whole process's.
_one_at_a_time = threading.Lock()


def to_onnx(weights: Path, *, io: Io = "uint8") -> ir.Model:
    """The generator in fp32, for any size: on uint8 [N, H, W, C], or on float [N, C, H, W] in [-1, 1]."""
    generator = load_generator(weights)
    spec = generator.spec
    # The tracer would build in a size of 1, two sizes being equal, or a size that needs no padding.
    height, width = 2 * spec.least_size + 1, 3 * spec.least_size + 1
    module: torch.nn.Module
    if io == "uint8":
        module, axes = PixelContract(generator, spec), {0: "N", 1: "H", 2: "W"}
        example = torch.zeros(2, height, width, spec.in_channels, dtype=torch.uint8)
    else:
        module, axes = AnySize(generator, spec), {0: "N", 2: "H", 3: "W"}
        example = torch.zeros(2, spec.in_channels, height, width)
    with _one_at_a_time, _quiet():
        program = torch.onnx.export(
            module.eval(),
            (example,),
            input_names=["input"],
            output_names=["output"],
            dynamic_shapes=(dict.fromkeys(axes, torch.export.Dim.DYNAMIC),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model
    _forget_the_trace(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape([axes.get(axis, size) for axis, size in enumerate(value.shape or ())])
    card = read_card(weights)
    assert card is not None
    model.metadata_props[METADATA_KEY] = card.to_json()
    model.producer_name, model.producer_version = "cgx", __version__
    return model


def save(model: ir.Model, path: Path) -> None:
    """Write one self-contained file."""
    with atomic(path) as partial:
        ir.save(model, partial, format="protobuf")


def _forget_the_trace(model: ir.Model) -> None:
    """Drop the exporter's notes: stack traces with the paths of this machine, and its formulas for sizes."""
    ClearMetadataAndDocStringPass()(model)
    graph = model.graph
    for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
        value.metadata_props.clear()
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, which no user can act on."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
