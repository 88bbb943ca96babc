"""What is done to one picture before and after the network, be it from a file or from memory."""

from dataclasses import replace

import numpy as np

from cyclegan_export.errors import ModelError, PictureError
from cyclegan_export.images import Pixels
from cyclegan_export.images.fit import fitted_size, resize, to_array, to_image
from cyclegan_export.images.frames import Frame
from cyclegan_export.images.read import Picture, read_frame
from cyclegan_export.prepare.model import Model
from cyclegan_export.translate.options import Options


class Conversion:
    def __init__(self, model: Model, options: Options) -> None:
        if {model.in_channels, model.out_channels} - {1, 3}:
            raise ModelError(
                f"{model.name} takes {model.in_channels} channels and gives {model.out_channels}, "
                "but a picture has 1 or 3. Run its exported file on your own arrays."
            )
        self.model, self.options = model, options
        self.scale = options.scale_for(model)
        self.value_range = options.range_for(model)

    def decode(self, frame: Frame) -> Picture:
        picture = read_frame(frame, self.model.in_channels, self.value_range, self.scale)
        if picture.extent and self.value_range and not self.options.value_range:
            (low, high), (black, white) = picture.extent, self.value_range
            if picture.clipped or 0 < high - low < (white - black) / 255:
                raise PictureError(
                    f"its values run from {low:g} to {high:g}, "
                    f"{'beyond' if picture.clipped else 'under one level of'} the {black:g} to {white:g} "
                    "of the model's training; say which are black and white with --range LO:HI"
                )
        if picture.alpha is None:
            return picture
        return replace(picture, alpha=resize(picture.alpha, *self.output_size(picture.source_size)))

    def finished(self, picture: Picture, result: Pixels) -> Pixels:
        """The network's result for `picture`, at the output's size and with its alpha."""
        if result.shape[2] != self.model.out_channels:  # It went round the network.
            result = to_array(to_image(result).convert("L" if self.model.out_channels == 1 else "RGB"))
        result = resize(result, *self.output_size(picture.source_size))
        return result if picture.alpha is None else np.concatenate([result, picture.alpha], axis=2)

    def output_size(self, source_size: tuple[int, int]) -> tuple[int, int]:
        return source_size if self.options.restore_size else fitted_size(*source_size, self.scale)
