"""From a Model to pieces that are open and checked."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from cyclegan_export.errors import CheckError, ModelError, UnavailableError
from cyclegan_export.images import Pixels
from cyclegan_export.machine import cores
from cyclegan_export.pieces.resident import Room
from cyclegan_export.pieces.stages import StageFile
from cyclegan_export.pieces.sweep import Pieces, Runner
from cyclegan_export.prepare.cache import usable_folder
from cyclegan_export.prepare.graphs import cut_graph
from cyclegan_export.prepare.hardware import device_name
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.parity import check_once
from cyclegan_export.prepare.target import Target
from cyclegan_export.progress import Progress

# Windows are cut smaller so that each lane has one, which puts seams through the small probes too.
ROOM_FOR_PROBES = Room(lanes=4, window_bytes=1 << 20, map_bytes=sys.maxsize)


def open_pieces(model: Model, target: Target, progress: Progress) -> Pieces:
    """They compute in fp32, or as an fp16 graph does. Raises a CgxError that says why there are none."""
    if target.backend not in ("ort", "torch"):
        instead = "the .onnx beside the engine" if model.kind == "engine" else "--backend ort"
        raise UnavailableError(f"The {target.backend} backend cannot run it in pieces, but {instead} can.")

    def checked(*, tuned: bool) -> Pieces:
        file = cut_graph(model, progress, tuned=tuned)
        pieces = Pieces(StageFile(file), _loader(target), usable_folder())

        def translate(pixels: Pixels) -> Pixels:
            return np.stack([pieces.translate(picture, ROOM_FOR_PROBES) for picture in pixels])

        key = file.name, target.backend, device_name(target.device)
        check_once(translate, model, model.precision or "fp32", target.device, *key)
        return pieces

    if (target.backend, target.device) != ("ort", "cpu"):
        return checked(tuned=False)
    try:
        return checked(tuned=True)
    except (CheckError, ModelError) as error:
        pieces = checked(tuned=False)
        progress.warn(f"The tuned pieces are not used: {error} The portable ones are slower.")
        return pieces


def _loader(target: Target) -> Callable[[bytes], Runner]:
    if target.backend == "torch":
        from cyclegan_export.pieces.on_torch import TorchStage
        from cyclegan_export.prepare.torch_lanes import on_own_threads

        if target.device != "cpu":
            return partial(TorchStage, device=target.device)
        return lambda graph: on_own_threads(TorchStage(graph, "cpu"), lanes=cores(), threads=1)
    from cyclegan_export.backends.ort_backend import OrtGraph

    return lambda graph: OrtGraph(graph, target.device).outputs
