"""From another project's checkpoint to one of our weights files."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from cyclegan_export.errors import ModelError
from cyclegan_export.images.scale import Scale
from cyclegan_export.models.card import Card
from cyclegan_export.models.foreign import aladdin_resnet, encoder_resnet, nested_unet, numbered_resnet
from cyclegan_export.models.foreign.layout import Layout, MisfitError, some_of, transfer
from cyclegan_export.models.foreign.read import SAVE_WEIGHTS, Weights, read_state_dicts
from cyclegan_export.models.weights import check_finite_weights, save_weights

# Each has MARK, the pattern of a key that only its generators have, and `recognise`.
FAMILIES = (numbered_resnet, nested_unet, aladdin_resnet, encoder_resnet)
OTHER_LAYOUTS = "Export the generator to ONNX in its own project, and give cgx that file."


class Found(NamedTuple):
    """A generator in a file: the keys that lead to it, and its tensors."""

    place: str
    weights: Weights
    recognise: Callable[[Weights], Layout]


def convert(checkpoint: Path, destination: Path, scale: Scale | None = None) -> None:
    """Save the one generator in `checkpoint` as ours, or raise a ModelError that says what the file is."""
    generator = _only_generator(checkpoint)
    try:
        layout = generator.recognise(generator.weights)
        weights = transfer(generator.weights, layout)
    except MisfitError as error:
        raise ModelError(
            f"{checkpoint} has an unknown layout: it is close to one that cgx reads, but {error}. "
            + OTHER_LAYOUTS
        ) from error
    check_finite_weights(weights, checkpoint)
    save_weights(destination, weights, Card(layout.spec, scale, origin={"layout": layout.name}))


def _only_generator(checkpoint: Path) -> Found:
    state_dicts = read_state_dicts(checkpoint)
    found = [generator for item in state_dicts.items() for generator in _generators(*item)]
    if len(found) == 1:
        return found[0]
    if found:
        raise ModelError(
            f"{checkpoint} holds {len(found)} generators: {', '.join(each.place for each in found)}. "
            f"Save the one that you want in a file of its own: {SAVE_WEIGHTS}"
        )
    # This leaves out an optimizer's state.
    networks = {place: w for place, w in state_dicts.items() if any("weight" in key for key in w)}
    if not networks:
        raise ModelError(f"{checkpoint} holds no network's weights. Save a generator's with: {SAVE_WEIGHTS}")
    if all(map(_is_discriminator, networks.values())):
        raise ModelError(
            f"{checkpoint} is a discriminator, which only scores pictures. "
            "Use the generator that was saved with it, such as latest_net_G_A.pth."
        )
    contents = "; ".join(
        f"{place + ': ' if place else ''}{some_of(list(weights))}" for place, weights in networks.items()
    )
    raise ModelError(f"{checkpoint} has an unknown layout ({contents}). {OTHER_LAYOUTS}")


def _generators(place: str, weights: Weights) -> Iterator[Found]:
    """The generators in one state dict, which may be that of a module with several networks."""
    marks = {
        match[1]: family.recognise
        for family in FAMILIES
        for key in weights
        if (match := re.match(rf"((?:[^.]+\.)*?)(?:{family.MARK})", key))
    }
    for prefix, recognise in marks.items():
        own, neighbours = {}, defaultdict[str, Weights](dict)
        for key, tensor in weights.items():
            if key.startswith(prefix):
                own[key.removeprefix(prefix)] = tensor
            else:
                neighbours[".".join(key.split(".")[: prefix.count(".")])][key] = tensor
        # Any other neighbour may be a further stage of the generator, so `transfer` has to see it.
        for neighbour in neighbours.values():
            if not _is_discriminator(neighbour):
                own |= {f"../{key}": tensor for key, tensor in neighbour.items()}
        yield Found(f"{place}.{prefix}".strip("."), own, recognise)


def _is_discriminator(weights: Weights) -> bool:
    """Whether the convolutions widen, and the widest then feeds a single map of scores."""
    shapes = [tensor.shape for tensor in weights.values() if tensor.ndim == 4]
    widths = {shape[0] for shape in shapes}
    return len(widths) > 2 and any(shape[:2] == (1, max(widths)) for shape in shapes)
