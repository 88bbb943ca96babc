"""`cgx export`"""

import math
from typing import TYPE_CHECKING, Any

import click

import cyclegan_export
from cyclegan_export.cli import options
from cyclegan_export.cli.console import Messages, print_json, print_text, say

if TYPE_CHECKING:
    from cyclegan_export.prepare.exports import Exported


@click.command("export")
@click.argument("model", required=False, shell_complete=options.complete_model)
@click.option("--fp16", is_flag=True, help="Convolve in half precision; the norms stay in fp32.")
@click.option("--direction", type=click.Choice(["ab", "ba"]), help="[default: each that MODEL has]")
@click.option(
    "--io",
    type=click.Choice(["uint8", "float"]),
    default="uint8",
    show_default=True,
    help="uint8 [N, H, W, C], or float [N, C, H, W] in [-1, 1].",
)
@click.option("--shape", metavar="NxHxW|MIN:OPT:MAX", help="One fixed shape, or the range for an engine.")
@click.option(
    "--engine/--no-engine",
    default=None,
    help="Insist on TensorRT engines, or build none.  [default: where TensorRT and a GPU are present]",
)
@click.option(
    "--target", metavar="SM", help="Build with TensorRT-RTX for this compute capability, such as 89."
)
@click.option("-o", "--output", type=options.PATH, metavar="DIR", help="[default: <run>/export]")
@options.input_range
@options.output_range
@options.runs
@options.as_json
def command(
    as_json: bool,
    input_range: tuple[float, float] | None,
    output_range: tuple[float, float] | None,
    **flags: Any,
) -> None:
    """Write checked ONNX files, and TensorRT engines.

    MODEL is a run, a weights file, an .onnx or 'bundled'; by default, the newest run.

    \b
    Examples:
      cgx export                                      # the newest run
      cgx export --fp16                               # and engines, on a GPU
      cgx export faces --io float --shape 1x256x256   # for DeepStream
      cgx export faces --fp16 --target 89             # an RTX 40 engine
    """
    if input_range or output_range:
        flags["model"] = cyclegan_export.find_model(
            flags["model"],
            input_range=input_range,
            output_range=output_range,
            runs=flags["runs"],
            progress=Messages(),
        )
    results = cyclegan_export.export_model(**flags, progress=Messages())
    if as_json:
        precision = "fp16" if flags["fp16"] else "fp32"
        print_json({"model": results[0].model, "precision": precision, "files": list(map(_fields, results))})
    for result in results:
        if result.failure:
            say(f"Error: {result.path} was not written. {result.failure}", style="red")
        elif not as_json:
            verdict = result.parity or "unchecked, until it is first loaded on a GPU"
            print_text(f"{result.path}: {verdict}")
    if any(result.failure for result in results):
        raise click.exceptions.Exit(1)


def _fields(result: "Exported") -> dict[str, object]:
    parity = result.parity
    return {
        "direction": result.direction,
        "path": result.path,
        "failure": result.failure,
        "checked": parity is not None,
        "worst_difference": parity and parity.worst_difference,
        "psnr": parity.psnr if parity and math.isfinite(parity.psnr) else None,
    }
