"""The ONNX graphs of a model, made on demand and kept in the cache. They have not been checked yet."""

from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from cyclegan_export.backends import Precision
from cyclegan_export.errors import CheckError, ModelError
from cyclegan_export.export import NormForm
from cyclegan_export.prepare.cache import cached, is_cached, outlasts_process
from cyclegan_export.prepare.hardware import cpu_features, cpu_name
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.plan import Tuning
from cyclegan_export.progress import SILENT, Progress

if TYPE_CHECKING:
    from cyclegan_export.export.mapped import MappedGraph


def is_exported(model: Model) -> bool:
    return is_cached(_portable_key(model), ".onnx")


def _portable_key(model: Model) -> list[object]:
    return ["portable", model.path.name]


def portable_graph(model: Model, progress: Progress = SILENT) -> Path:
    """The graph under the pixel contract, in standard operators and untuned."""
    if model.kind == "onnx":
        return model.path

    def make(destination: Path) -> None:
        which = f"{model.name} ({model.direction})" if model.direction else model.name
        later = "later runs will find it in the cache"
        if not outlasts_process():
            later = "to keep it for later runs, set CGX_CACHE to a writable folder"
        progress.note(f"Exporting {which} to ONNX; {later}.")
        from cyclegan_export.export.to_onnx import save, to_onnx

        save(to_onnx(model.path), destination)

    return cached(_portable_key(model), ".onnx", make)


def tuned_graph(
    model: Model, tuning: Tuning | None, progress: Progress = SILENT, *, norm_form: NormForm = "rows"
) -> Path:
    """The portable graph, rewritten for a CPU. Its weights are a second entry, beside it.

    With `tuning=None`, only the norms are rewritten, for numerical stability on any device.
    """
    tile, strided, precision = tuning or (None, "none", "fp32")

    @cache
    def tuned() -> "MappedGraph":
        import onnx_ir as ir

        from cyclegan_export.export.mapped import MappedGraph
        from cyclegan_export.export.tune import tune_for_cpu

        graph = ir.load(portable_graph(model, progress))
        try:
            return MappedGraph(tune_for_cpu(graph, tile, strided, precision, norm_form=norm_form))
        except Exception as error:  # A stranger's graph may hold anything, and still run as it is.
            raise CheckError(f"{model.name} could not be tuned ({error!r}).") from error

    weights = cached(["tuned", model.path.name, tuning], ".data", lambda path: tuned().save_weights(path))
    # The norms add no weights, so all their forms share one file of them.
    return cached(
        ["tuned", weights.name, norm_form], ".onnx", lambda path: tuned().save_graph(path, weights.name)
    )


def make_reference_graph(model: Model) -> Path:
    """The graph of an ONNX `model` with its norms in float64, and with float32 pixels as its input."""

    def make(destination: Path) -> None:
        import onnx_ir as ir

        from cyclegan_export.export.tune import widen_norms

        graph = ir.load(model.path)
        graph.graph.inputs[0].dtype = ir.DataType.FLOAT
        try:
            ir.save(widen_norms(graph), destination)
        except Exception as error:  # A third-party graph can contain anything.
            raise ModelError(f"The norms of {model.name} could not be rewritten ({error!r}).") from error

    return cached(["reference", model.path.name], ".onnx", make)


def compiled_graph(graph: Path, precision: Precision) -> Path:
    """One of these graphs, as OpenVINO compiles it for this CPU."""
    from cyclegan_export.backends.openvino_backend import COMPILED, save_compiled

    key = ["compiled", graph.name, precision, cpu_name(), cpu_features()]
    return cached(key, COMPILED, partial(save_compiled, graph, precision))


def cut_graph(model: Model, progress: Progress = SILENT, *, tuned: bool) -> Path:
    """The portable graph in stages, for a picture that is too large to run whole."""

    def make(destination: Path) -> None:
        import onnx_ir as ir

        from cyclegan_export.export.tune import tune_for_cpu
        from cyclegan_export.pieces.cut import cut
        from cyclegan_export.pieces.stages import write_stages

        graph = ir.load(portable_graph(model, progress))
        try:
            plan, parts = cut(graph)
            for stage, part in zip(plan.stages, parts, strict=True):
                if tuned:  # Large tiles cost little here, where one stage is loaded at a time.
                    tune_for_cpu(part, tile=8, strided="all", depth=stage.reads[0].step.bit_length() - 1)
        except Exception as error:  # A stranger's graph may hold anything.
            raise CheckError(f"{model.name} cannot be cut into pieces: {error}.") from error
        write_stages(destination, plan, (ir.to_proto(part).SerializeToString() for part in parts))

    return cached(["cut", model.path.name, tuned], ".zip", make)


def half_graph(model: Model, progress: Progress = SILENT) -> Path:
    """The portable graph in fp16."""

    def make(destination: Path) -> None:
        import onnx_ir as ir

        from cyclegan_export.export.half import to_half

        ir.save(to_half(ir.load(portable_graph(model, progress))), destination)

    return cached(["half", model.path.name], ".onnx", make)
