"""A graph that has been cut, as plain data and as one file. Nothing here imports onnx."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import msgspec
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Window = tuple[slice, slice]

INDEX = "stages.json"


@dataclass(frozen=True)
class Map:
    """Feature maps of the whole picture, as [H, W, C]."""

    name: str
    channels: int
    dtype: str
    step: int
    """The picture's pixels along one side of one of its cells."""

    @property
    def bytes_a_pixel(self) -> float:
        return self.channels * np.dtype(self.dtype).itemsize / self.step**2


@dataclass(frozen=True)
class Stage:
    """A graph with no norm in it, from one window of some maps to the same window of others."""

    reads: tuple[Map, ...]
    statistics: tuple[str, ...]
    """Its other inputs: means and variances from earlier stages."""
    gives: tuple[Map, ...]
    """The first is the one that a norm waits for, or in the last stage the translated picture."""
    halo: int
    """How far in from a window's edge its results are wrong, in the picture's pixels."""
    unit: int
    """The step of its coarsest map. Windows begin and end on multiples of this."""
    bytes_a_pixel: float
    """Of its largest map."""


@dataclass(frozen=True)
class Stages:
    stages: tuple[Stage, ...]
    picture: Map
    multiple: int
    least: int
    """The pixel contract pads each side to a `multiple`, and to `least`."""

    def padded(self, length: int) -> int:
        return max(length + -length % self.multiple, self.least)

    @property
    def result(self) -> Map:
        return self.stages[-1].gives[0]

    def held_in(self, index: int) -> set[Map]:
        """The maps that need a place during one stage."""
        made = {maps for stage in self.stages[: index + 1] for maps in stage.gives}
        wanted = {maps for stage in self.stages[index:] for maps in stage.reads}
        return (made | {self.picture}) & (wanted | {self.result})


def statistic_names(measured: str) -> tuple[str, str, str]:
    """The residual is the rounding error of the mean in the element type of the features."""
    return f"{measured}.mean", f"{measured}.residual", f"{measured}.variance"


def write_stages(path: Path, stages: Stages, graphs: Iterable[bytes]) -> None:
    with ZipFile(path, "w") as archive:
        archive.writestr(INDEX, msgspec.json.encode(stages))
        for index, graph in enumerate(graphs):
            archive.writestr(f"{index}.onnx", graph)


class StageFile:
    """Stays open, so that it can be read after the cache has let it go. Graphs are read one at a time."""

    def __init__(self, path: Path) -> None:
        self._archive = ZipFile(path)
        self.stages = msgspec.json.decode(self._archive.read(INDEX), type=Stages)

    def graph(self, index: int) -> bytes:
        return self._archive.read(f"{index}.onnx")
