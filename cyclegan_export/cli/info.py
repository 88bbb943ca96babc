"""`cgx info`"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from cyclegan_export.cli import options
from cyclegan_export.cli.console import Messages, print_json, print_text

Line = tuple[str, object]


@click.command("info")
@click.argument("model", required=False, shell_complete=options.complete_model)
@options.runs
@options.as_json
def command(model: str | None, runs: Path, as_json: bool) -> None:
    """Describe a model, or what works here.

    With MODEL, its architecture and origin. Without, the backends that work on this machine and how
    to get the rest.

    \b
    Examples:
      cgx info
      cgx info bundled
    """
    from cyclegan_export.prepare.describe import describe_machine, describe_model
    from cyclegan_export.prepare.find import find_directions

    if model is None:
        result = describe_machine(runs)
        blocks = [_machine_lines(result)]
    else:
        generators = [
            describe_model(m) for m in find_directions(model, runs=runs, progress=Messages()).values()
        ]
        result = {"model": model, "generators": generators}
        blocks = [_model_lines(generator) for generator in generators]
    if as_json:
        print_json(result)
    else:
        print_text(*[line for block in blocks for line in ("", *_aligned(block))][1:])
    for fault in result.get("faults", ()):
        Messages().warn(fault)


def _machine_lines(facts: Mapping[str, Any]) -> Iterator[Line]:
    yield "Versions", _pairs(facts["versions"])
    yield "CPU", f"{facts['cpu']}; cores to use: {facts['cores']}"
    yield (
        "GPU",
        ", ".join(f"cuda:{index} {name}" for index, name in enumerate(facts["gpus"])) or "no NVIDIA GPU",
    )
    devices = defaultdict[str, dict[str, None]](dict)
    for setting in facts["backends"]:
        devices[setting["backend"]][setting["device"]] = None
    for backend, names in devices.items():
        yield f"Backend {backend}", f"works on {' and '.join(names)}"
    for backend, reason in facts["unavailable"].items():
        yield f"Backend {backend}", f"not available. {reason}"
    auto, cache, runs = facts["auto"], facts["cache"], facts["runs"]
    yield "Backend auto", f"{auto['backend']} on {auto['device']} in {', else '.join(auto['precisions'])}"
    yield "Cache", f"{cache['folder']}: {cache['bytes'] / 1e9:.2f} of {cache['cap_bytes'] / 1e9:g} GB"
    yield "Runs", f"{runs['folder']}: {', '.join(runs['names']) or 'none yet'}"


def _model_lines(facts: Mapping[str, Any]) -> Iterator[Line]:
    kind = " ".join(filter(None, [facts["precision"], facts["kind"]]))
    yield "File", f"{facts['file']} ({kind}, {facts['bytes'] / 1e6:,.1f} MB)"
    yield "Direction", facts["direction"] or "not recorded"
    yield "Architecture", facts.get("architecture", "not recorded")
    if "spec" in facts:
        shown = ("kind", "in_channels", "out_channels", "width", "blocks", "levels")
        if details := {key: value for key, value in facts["spec"].items() if value and key not in shown}:
            yield "", _pairs(details)
    if "parameters" in facts:
        yield "Parameters", f"{facts['parameters']:,}"
    yield "Channels", f"{facts['in_channels']} in, {facts['out_channels']} out"
    scale = facts.get("scale")
    side = "width" if scale and scale["side"] == "width" else "short side"
    yield "Works at", f"a {side} of {scale['pixels']} pixels" if scale else "each picture's own size"
    for label, key in ("Value range", "value_range"), ("Output range", "output_range"):
        if bounds := facts.get(key):
            yield label, "{:g} to {:g}".format(*bounds)
    if "engine" in facts:
        yield "Engine", _pairs(facts["engine"])
    origin = {key: value for key, value in facts.get("origin", {}).items() if key != "direction"}
    yield "Origin", _pairs(origin) or "not recorded"
    yield "Backends", ", ".join(facts["backends"])
    yield "Digest", facts["digest"]


def _pairs(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in values.items())


def _aligned(lines: Iterable[Line]) -> list[str]:
    return [f"{label:<17} {value}" for label, value in lines]
