"""The export that anyone would make: the bare module, with the exporter's defaults."""

import argparse
from pathlib import Path

Shape = tuple[int, int, int]
"""The batch, height and width."""


def export(weights: Path, path: Path, shape: Shape | None) -> None:
    """With no `shape`, for one picture of any size that the network can take."""
    import torch  # A peer that has its file already must not pay for these.

    from cyclegan_export.models.weights import load_generator

    generator = load_generator(weights)
    multiple = generator.spec.size_multiple
    batch, height, width = shape or (1, 4 * multiple, 6 * multiple)
    example = torch.zeros(batch, generator.spec.in_channels, height, width)
    axes = None if shape else (dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC),)
    torch.onnx.export(generator, (example,), path, dynamic_shapes=axes, external_data=False, verbose=False)


def parse_and_export(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """A peer's arguments. On a cold start it makes its own model file, in the same process."""
    parser.add_argument("--export", type=Path, help="first make the model from these weights")
    parser.add_argument("--shape", type=int, nargs=3, help="of that export")
    arguments = parser.parse_args()
    if arguments.export:
        export(arguments.export, arguments.model, arguments.shape)
    return arguments
