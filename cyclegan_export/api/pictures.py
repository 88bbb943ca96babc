"""`load`: a model that translates pictures in memory, by the steps of `cgx translate`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from PIL import Image

from cyclegan_export.api.given import Given, like, to_frame
from cyclegan_export.errors import PictureError
from cyclegan_export.images import Pixels
from cyclegan_export.images.depth import Range
from cyclegan_export.images.flat import is_flat
from cyclegan_export.images.read import Picture, check_size, explained
from cyclegan_export.models.card import Direction
from cyclegan_export.prepare.find import find_model
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.plan import Job
from cyclegan_export.prepare.target import choose_target
from cyclegan_export.prepare.translator import Translator, open_translator
from cyclegan_export.progress import SILENT, Progress
from cyclegan_export.translate.conversion import Conversion
from cyclegan_export.translate.options import Options


class LoadedModel:
    """One generator on a checked backend. Any number of threads may call it at once."""

    def __init__(self, conversion: Conversion, network: Translator) -> None:
        self._conversion, self._network = conversion, network
        self.name, self.direction = conversion.model.name, conversion.model.direction
        self.backend, self.device, self.precision = network.backend, network.device, network.precision

    def __repr__(self) -> str:
        return f"<LoadedModel {self.name!r}: {self.backend} on {self.device} in {self.precision}>"

    @overload
    def __call__(self, pictures: Image.Image | str | Path, /) -> Image.Image: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, pictures: Pixels, /) -> Pixels: ...
    @overload
    def __call__(self, pictures: Sequence[Image.Image | str | Path], /) -> list[Image.Image]: ...
    @overload
    def __call__(self, pictures: Sequence[Pixels], /) -> list[Pixels]: ...

    def __call__(self, pictures: Any, /) -> Any:
        """Translate a PIL image, a file, a uint8 array [H, W], [H, W, C] or [N, H, W, C], or a list."""
        if isinstance(pictures, list | tuple):
            return self._translate(pictures)
        if isinstance(pictures, np.ndarray) and pictures.ndim == 4 and pictures.size:
            return np.stack(self._translate(list(pictures)))
        return self._translate([pictures])[0]

    def _translate(self, given: Sequence[Given]) -> list[Any]:
        pictures = [self._decode(each) for each in given]
        results = [picture.pixels for picture in pictures]
        by_size = defaultdict[tuple[int, ...], list[int]](list)
        for index, pixels in enumerate(results):
            if not is_flat(pixels):
                by_size[pixels.shape[:2]].append(index)
        for size, indices in by_size.items():
            waiting = iter(indices)
            while batch := list(islice(waiting, self._network.batch_size(*size))):
                translated = self._network(np.stack([results[index] for index in batch]))
                for index, result in zip(batch, translated, strict=True):
                    results[index] = result
        return list(map(like, given, map(self._conversion.finished, pictures, results)))

    def _decode(self, given: Given) -> Picture:
        try:
            with explained():
                frame = to_frame(given)
                check_size(frame, self._conversion.scale, None)
                return self._conversion.decode(frame)
        except PictureError as error:
            name = given if isinstance(given, str | Path) else getattr(given, "filename", "") or "The picture"
            raise PictureError(f"{name}: {error}.") from error


def load(
    model: Model | str | Path | None = None,
    direction: Direction | None = None,
    *,
    backend: str = "auto",
    device: str = "auto",
    precision: str = "auto",
    size: Literal["auto", "native"] | int = "auto",
    restore_size: bool = False,
    value_range: Range | None = None,
    input_range: Range | None = None,
    output_range: Range | None = None,
    max_memory: int | None = None,
    concurrent: bool = False,
    runs: str | Path | None = None,
    progress: Progress = SILENT,
) -> LoadedModel:
    """Find a model, and open a backend that has matched PyTorch on it. The options are `cgx translate`'s.

    On a CPU each call has every core. With `concurrent` it has one, which serves many threads faster.
    """
    options = Options(size=size, restore_size=restore_size, value_range=value_range, max_memory=max_memory)
    choose_target(backend, device, precision)  # Missing hardware stops the job before the cache is touched.
    found = find_model(
        model, direction, input_range=input_range, output_range=output_range, runs=runs, progress=progress
    )
    conversion = Conversion(found, options)
    job = Job(pixels=conversion.scale.pixels**2 if conversion.scale else Job.pixels, in_turn=not concurrent)
    network = open_translator(
        found,
        backend=backend,
        device=device,
        precision=precision,
        job=job,
        max_memory=max_memory,
        progress=progress,
    )
    return LoadedModel(conversion, network)
