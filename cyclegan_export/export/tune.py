"""The portable graph, rewritten for speed on a CPU and for stable norms. The result is standard ONNX."""

import onnx_ir as ir
from onnx_ir.passes import common

from cyclegan_export.export import CpuPrecision, NormForm, Strided
from cyclegan_export.export.passes.antialias import expand_antialiased_resizes
from cyclegan_export.export.passes.bfloat import narrow_products
from cyclegan_export.export.passes.centering import center_stems, mark_centered_norms
from cyclegan_export.export.passes.head import split_head
from cyclegan_export.export.passes.norm_bias import drop_bias_before_norm
from cyclegan_export.export.passes.scan_shapes import declare_scan_shapes
from cyclegan_export.export.passes.stable_norm import branch_on_area, flatten_norms, stabilize_norms
from cyclegan_export.export.passes.winograd import use_winograd

LEAST_OPSET = 18
"""Before it, some of the operators that the passes write took their axes as attributes."""


def tune_for_cpu(
    model: ir.Model,
    tile: int | None = 4,
    strided: Strided = "none",
    precision: CpuPrecision = "fp32",
    depth: int = 0,
    *,
    norm_form: NormForm = "rows",
) -> ir.Model:
    """Rewrite `model` in place, and return it.

    Tiles of 8 are faster from 256x256 up, but their weights take three times the memory, and longer to load.
    With None, only the norms are rewritten, for numerical stability.
    `precision` is what the runtime will be told to compute in; bf16 can afford tiles of 4 at most.
    `depth` is for a part of a network: how often its input has been halved.
    """
    if model.opset_imports.get("", 0) < LEAST_OPSET:
        return model
    declare_scan_shapes(model)
    expand_antialiased_resizes(model.graph)
    drop_bias_before_norm(model.graph)
    center_stems(model.graph)
    mark_centered_norms(model.graph)
    if tile:
        split_head(model.graph)
        use_winograd(model.graph, tile, strided, depth, precision)
    if precision == "bf16":
        narrow_products(model.graph)
    common.RemoveUnusedNodesPass()(model)  # Including the norms that now run in tiles.
    if norm_form == "chunks":
        flatten_norms(model.graph.all_nodes())
    nodes = list(model.graph.all_nodes())  # Listed first, to leave out the branches.
    if norm_form == "branches":
        branch_on_area(nodes)
    stabilize_norms(node for node in nodes if node.graph is not None)
    return _clean_up(model)


def widen_norms(model: ir.Model) -> ir.Model:
    """Rewrite `model` in place to normalize in float64, as a reference for low-contrast images."""
    declare_scan_shapes(model)
    stabilize_norms(model.graph.all_nodes(), ir.DataType.DOUBLE)
    return _clean_up(model)


def _clean_up(model: ir.Model) -> ir.Model:
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    # That pass lets a subgraph share a name with a later value of its parent, which ONNX Runtime rejects.
    for index, subgraph in enumerate(model.graph.subgraphs()):
        for value in (output for node in subgraph for output in node.outputs):
            value.name = f"subgraph_{index}/{value.name}"
    return model
