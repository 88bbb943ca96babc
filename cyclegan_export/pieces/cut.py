"""Cuts the portable graph into stages, one for each norm and one for the result."""

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from cyclegan_export.export.passes.norm_bias import drop_bias_before_norm
from cyclegan_export.export.passes.ops import is_op
from cyclegan_export.pieces.reach import POINTWISE, TO_PIXELS, TO_PLANES, Reach, UncuttableError, follow
from cyclegan_export.pieces.stages import Map, Stage, Stages
from cyclegan_export.pieces.unframe import drop_frame, open_norms, part


def cut(model: ir.Model) -> tuple[Stages, list[ir.Model]]:
    """Uses up `model`. Each stage's graph takes and gives maps as [1, H, W, C]."""
    multiple, least = drop_frame(model)
    drop_bias_before_norm(model.graph)
    cutter = _Cutter(model, open_norms(model))
    goals = dict.fromkeys([*cutter.measured.values(), model.graph.outputs[0]])
    stages, graphs = zip(*map(cutter.stage_for, goals), strict=True)
    if any(size % stage.unit for stage in stages for size in (multiple, least)):
        raise UncuttableError("it takes sizes that its strides do not divide")
    return Stages(stages, cutter.describe(model.graph.inputs[0]), multiple, least), list(graphs)


class _Cutter:
    def __init__(self, model: ir.Model, measured: dict[ir.Value, ir.Value]) -> None:
        self.model, self.measured = model, measured
        picture = model.graph.inputs[0]
        self.maps = _reaches(list(model.graph), {picture: Reach(channel_axis=3)})
        self.stored = {picture}
        self.done: set[ir.Node] = set()

    def stage_for(self, goal: ir.Value) -> tuple[Stage, ir.Model]:
        """From what earlier stages have stored to `goal`, and to whatever later ones will need."""
        nodes = self._nodes_for(goal)
        self.done.update(nodes)
        taken = dict.fromkeys([*(value for node in nodes for value in node.inputs), goal])
        reads = [value for value in taken if value in self.stored]
        statistics = [value for value in taken if value in self.measured]
        made = [node.outputs[0] for node in nodes if node.outputs[0] in self.maps]
        needed = [value for value in made if not self.done.issuperset(value.consumers())]
        kept = [origin for origin in map(self._origin, needed) if origin not in self.stored]
        self.stored.update(kept)
        gives = list(dict.fromkeys([goal, *kept]))

        edges = {v: Reach(self.maps[v].step, channel_axis=self.maps[v].channel_axis) for v in reads}
        reaches = _reaches(nodes, edges)
        if any(reaches[value].excess for value in gives):
            raise UncuttableError("it has norms on maps that are padded or cropped")
        unit = max(reach.step for reach in reaches.values())
        halo = max(reaches[value].halo for value in gives)
        stage = Stage(
            tuple(map(self.describe, reads)),
            tuple(str(value.name) for value in statistics),
            tuple(map(self.describe, gives)),
            halo + -halo % unit,
            unit,
            max(self.describe(value).bytes_a_pixel for value in reaches),
        )
        graph = part(self.model, *gives, inputs=reads + statistics)
        planes = {value.name for value in (*reads, *gives) if self.maps[value].channel_axis == 1}
        _put_channels_last(graph, planes)
        return stage, graph

    def describe(self, value: ir.Value) -> Map:
        reach = self.maps[value]
        channels = value.shape[reach.channel_axis] if value.shape else None
        if not isinstance(channels, int) or value.dtype is None:
            raise UncuttableError("it does not say how many channels its maps have")
        return Map(str(value.name), channels, value.dtype.numpy().name, reach.step)

    def _nodes_for(self, goal: ir.Value) -> list[ir.Node]:
        wanted, nodes = {goal}, []
        for node in reversed(self.model.graph):
            if wanted.intersection(node.outputs) - self.stored:
                nodes.append(node)
                wanted.update(filter(None, node.inputs))
        return nodes[::-1]

    def _origin(self, value: ir.Value) -> ir.Value:
        """What to store for `value`. A norm or a ReLU is quicker to repeat than its result is to store."""
        while (
            (node := value.producer()) and value not in self.stored and is_op(node, *POINTWISE, "Transpose")
        ):
            source, *others = {source for source in node.inputs if source in self.maps}
            if others or source is None:
                break
            value = source
        return value


def _reaches(nodes: list[ir.Node], edges: dict[ir.Value, Reach]) -> dict[ir.Value, Reach]:
    known = dict(edges)
    for node in nodes:
        if any(value in known for value in node.inputs):
            known[node.outputs[0]] = follow(node, known)
    return known


def _put_channels_last(model: ir.Model, planes: set[str | None]) -> None:
    """Then a window's rows are long runs of memory, and Winograd's tiles need no transposing."""
    graph = model.graph
    for index, value in enumerate(list(graph.outputs)):
        if value.name in planes:
            graph.append(node := ir.node("Transpose", [value], {"perm": TO_PIXELS}))
            node.outputs[0].type, graph.outputs[index] = value.type, node.outputs[0]
    for index, value in enumerate(list(graph.inputs)):
        if value.name in planes:
            graph.inputs[index] = window = ir.Value(name=value.name, type=value.type)
            node = ir.node("Transpose", [window], {"perm": TO_PLANES})
            value.replace_all_uses_with(node.outputs[0])
            graph.insert_before(graph[0], node)
            if value.shape:
                window.shape = ir.Shape([1, None, None, value.shape[1]])
    NameFixPass()(model)
