"""Any generator's ONNX file, brought under the pixel contract."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from onnx_ir.passes.common import TopologicalSortPass
from onnxscript import optimizer

from cyclegan_export.errors import ModelError
from cyclegan_export.export.graph_trials import ROOMY, Run, Sizes, Trials, agree, as_maps
from cyclegan_export.export.pixel_frame import frame
from cyclegan_export.export.range_inference import AmbiguousRangeError, infer_ranges
from cyclegan_export.models.card import METADATA_KEY
from cyclegan_export.models.downloads import check_download
from cyclegan_export.models.io_ranges import (
    DEFAULT_RANGES,
    INFER_RANGES,
    RequestedRanges,
    reject_requested_ranges,
)

SCALE_KEY = "cgx.scale"
"""Metadata: the short side that a graph of fixed size was exported at."""
NOTE_KEY = "cgx.note"
"""Metadata: what to tell the user of a graph that runs at one size only."""
IMPORTED_KEY = "cgx.imported"
"""Metadata: marks a third-party graph that cgx has wrapped, so that its export is read like a native one."""
RANGES_KEY = "cgx.ranges"
"""Metadata: the wrapped graph's input range, its output range and the evidence for them, as JSON."""

# The frame needs this opset, and the opset this IR version.
OPSET, IR_VERSION = 18, 8
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
USUAL_SIDE = 256
NOT_FINITE_REASON = "gives values that are not finite. Export an earlier checkpoint, or in fp32."
EXPECTED_SIGNATURE = "cgx needs a generator from one float [N, C, H, W] image to another of the same size."


class _UnfitError(Exception):
    """Why a graph is not a generator that we can run."""


def adopt(path: Path, load: Callable[[Path], Run], requested: RequestedRanges = INFER_RANGES) -> ir.Model:
    """The graph in `path`, on uint8 [N, H, W, C] of any size. `load` opens an ONNX file for trial runs."""
    model = _read(path)
    is_cgx_export = any(entry.key in (METADATA_KEY, IMPORTED_KEY) for entry in model.metadata_props)
    if is_cgx_export:
        reject_requested_ranges(path, requested)
    if is_cgx_export and model.graph.input[0].type.tensor_type.elem_type == TensorProto.UINT8:
        # `cgx export --shape` fixes only the declared sizes.
        for end in (model.graph.input[0], model.graph.output[0]):
            for axis, name in zip(end.type.tensor_type.shape.dim, "NHW", strict=False):
                axis.dim_param = name
        wrapped = ir.from_proto(model)
        wrapped.metadata_props.pop(RANGES_KEY, None)
        return wrapped

    def open_model(changed: ModelProto) -> Run:
        with TemporaryDirectory() as folder:
            onnx.save(changed, Path(folder, path.name), "protobuf")
            return load(Path(folder, path.name))

    try:
        picture = _picture_input(model)
        adopted = _adopted(
            model,
            picture,
            load(path),
            open_model,
            RequestedRanges(*DEFAULT_RANGES) if is_cgx_export else requested,
        )
    except _UnfitError as error:
        raise ModelError(f"{path} {error}") from error
    except AmbiguousRangeError as error:
        raise ModelError(
            f"The value ranges of {path} cannot be inferred: {error}. Pass --input-range and --output-range, "
            "such as -1:1, 0:1 or 0:255, to cgx translate, or to cgx export, whose file needs no flags."
        ) from error
    if not is_cgx_export:
        adopted.metadata_props[IMPORTED_KEY] = "1"
    return adopted


def _adopted(
    model: ModelProto,
    picture: ValueInfoProto,
    run: Run,
    open_model: Callable[[ModelProto], Run],
    requested: RequestedRanges,
) -> ir.Model:
    batch, channels, height, width = _declared(picture)
    dtype = helper.tensor_dtype_to_np_dtype(picture.type.tensor_type.elem_type)
    original = Trials(run, channels or 3, dtype)
    model = _freed(model, picture.name)
    trials = replace(original, run=open_model(model))

    fixed = bool(height and width)
    sizes = _free_sizes(model, trials, height, width)
    side = max(sizes.least, ROOMY) if sizes else USUAL_SIDE
    batch, height, width = batch or 1, height or side, width or side
    _check_generator(original, batch, height, width)
    if not (sizes or (fixed and trials.keeps(height, width))):
        raise _UnfitError(
            "runs only at some sizes. Export it with a batch of 1 and a fixed height and width."
        )

    ranges, evidence = infer_ranges(
        _simplified(ir.from_proto(model)).graph, requested, partial(original.run_probes, height, width, batch)
    )
    original, trials = (
        replace(runner, input_range=ranges.input, output_range=ranges.output) for runner in (original, trials)
    )
    expected = original.output(height, width, batch)
    if not np.isfinite(expected).all():
        raise _UnfitError(NOT_FINITE_REASON)

    batches = trials.takes_batches(*((side, side) if sizes else (height, width)))
    ends = trials.channels, expected.shape[1]
    model.graph.CopyFrom(frame(model.graph, sizes or (height, width), ends, ranges, batches=batches))
    adopted = _simplified(ir.from_proto(model))
    # From here on this graph is the reference, so this is its only comparison with the user's file.
    pixels = open_model(ir.to_proto(adopted))(trials.noise(height, width, batch))
    if not agree(as_maps(pixels), expected.clip(-1, 1)):
        raise _UnfitError(f"gives other pictures once it is converted. Export it at opset {OPSET}.")

    if evidence or ranges != DEFAULT_RANGES:
        adopted.metadata_props[RANGES_KEY] = json.dumps([*ranges, evidence])
    if fixed:
        adopted.metadata_props[SCALE_KEY] = str(min(height, width))
    if not sizes:
        adopted.metadata_props[NOTE_KEY] = (
            f"This graph runs only at {width}x{height}, so each picture is resampled to fit inside that, "
            "and back. For full detail, export it with a free height and width, or use its checkpoint."
        )
    return adopted


def _read(path: Path) -> ModelProto:
    check_download(path)
    try:
        model = onnx.load(path, "protobuf")
    except DecodeError:
        model = ModelProto()
    except (onnx.checker.ValidationError, ValueError, OSError) as error:
        raise ModelError(
            f"{path} keeps its weights in another file, which is missing or cut off. Copy that too. ({error})"
        ) from error
    if not (model.graph.output and model.opset_import):
        raise ModelError(f"{path} is cut off, or is not an ONNX file. Download or export it again.")
    return model


def _picture_input(model: ModelProto) -> ValueInfoProto:
    # Old exporters list the weights among the inputs.
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs: list[ValueInfoProto] = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) == 1 and inputs[0].type.tensor_type.elem_type in FLOATS:
        shape = _declared(inputs[0])
        if len(shape) == 4 and (shape[1] in (1, 3) or not (shape[1] or shape[3] in (1, 3))):
            return inputs[0]
    raise _UnfitError(f"takes {' and '.join(map(_describe, inputs)) or 'no input'}. {EXPECTED_SIGNATURE}")


def _describe(value: ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    axes = ", ".join(str(axis.dim_value or axis.dim_param or "?") for axis in tensor.shape.dim)
    return f"{TensorProto.DataType.Name(tensor.elem_type).lower()} [{axes}]"


def _declared(value: ValueInfoProto) -> list[int]:
    """The shape, with 0 for each free axis."""
    tensor = value.type.tensor_type
    return [max(axis.dim_value, 0) for axis in tensor.shape.dim] if tensor.HasField("shape") else [0] * 4


def _freed(model: ModelProto, picture: str) -> ModelProto:
    """The model at our opset or later, with one input, one output and no declared sizes."""
    # ONNX Runtime's fp16 converter leaves the nodes unsorted, which only ONNX Runtime accepts.
    sorting = TopologicalSortPass()(ir.from_proto(model))
    if sorting.modified:
        model = ir.to_proto(sorting.model)
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), OPSET)
    if opset < OPSET:
        try:
            model = onnx.version_converter.convert_version(model, OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise _UnfitError(f"cannot be raised from opset {opset}. Export it at opset {OPSET}.") from error
    model.ir_version = max(model.ir_version, IR_VERSION)
    graph = model.graph
    ends = next(value for value in graph.input if value.name == picture), graph.output[0]
    for values, end in zip((graph.input, graph.output), ends, strict=True):
        free = helper.make_tensor_value_info(end.name, end.type.tensor_type.elem_type, None)
        del values[:]
        values.append(free)
    del graph.value_info[:]
    return model


def _simplified(model: ir.Model) -> ir.Model:
    """With its constants worked out, so that the tuning passes can read them."""
    optimizer.inline(model)
    # The TorchScript exporter computes the margins of every Pad from a ConstantOfShape.
    optimizer.fold_constants(
        model, onnx_shape_inference=True, should_fold=lambda node: node.op_type == "ConstantOfShape" or None
    )
    optimizer.remove_unused_nodes(model)
    return model


def _free_sizes(model: ModelProto, trials: Trials, height: int, width: int) -> Sizes | None:
    """The sizes that the graph really takes: a size that is declared fixed is seldom built in."""
    if not (height or width):
        return trials.sizes()
    # A sum may be divided by a built-in count of pixels, which would be wrong and still run.
    if any(node.op_type.startswith(("ReduceSum", "ReduceL")) for node in model.graph.node):
        return None
    if sizes := trials.sizes():
        # A built-in crop shows only on a larger picture.
        larger = ((side // sizes.multiple + 1) * sizes.multiple for side in (height, width))
        return sizes if trials.keeps(*(max(side, sizes.least) for side in larger)) else None
    return None


def _check_generator(trials: Trials, batch: int, height: int, width: int) -> None:
    output = trials.output(height, width, batch)
    if output.shape[2:] != (height, width) or output.shape[1] not in (1, 3):
        raise _UnfitError(
            f"is not a picture-to-picture generator: it turns a {width}x{height} picture into "
            f"{list(output.shape)}, as a discriminator, a classifier or an upscaler would. "
            + EXPECTED_SIGNATURE
        )
    # The input range is not known yet, and one with negative values may give NaN.
    finite = np.isfinite(output)
    if not finite.any():
        raise _UnfitError(NOT_FINITE_REASON)
    if not agree(trials.output(height, width, batch)[finite], output[finite]):
        raise _UnfitError("gives another picture each time, as dropout does. Export it without dropout.")
