"""One model file, read into a Model. Only the first reading of a foreign file imports torch or onnx."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from cyclegan_export.backends import Precision
from cyclegan_export.errors import ModelError
from cyclegan_export.files import digest
from cyclegan_export.images.scale import Scale
from cyclegan_export.machine import cores
from cyclegan_export.models.card import DIRECTIONS, METADATA_KEY, Card, Direction, read_card
from cyclegan_export.models.foreign.junyanz_run import check_options, generators_in, training_scale
from cyclegan_export.models.io_ranges import (
    DEFAULT_RANGES,
    INFER_RANGES,
    IoRanges,
    RequestedRanges,
    format_range,
    reject_requested_ranges,
)
from cyclegan_export.prepare.cache import cached, remembered_digest

Kind = Literal["weights", "onnx", "engine"]
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
ATTEMPTS = 3


@dataclass(frozen=True)
class Model:
    """One generator, as it was at the moment that it was found."""

    name: str
    """To print."""
    source: Path
    """The user's file."""
    path: Path
    """The file to load. An engine is its own; any other is a copy in the cache, which never changes:
    one of our weights files, or a self-contained graph under the pixel contract."""
    kind: Kind
    card: Card | None
    in_channels: int
    out_channels: int
    digest: str
    """Of the user's file and its scale or value ranges, so it outlasts the cache and this version of cgx."""
    direction: Direction | None = None
    """None where nothing says."""
    scale: Scale | None = None
    """The scale that it was trained or exported at."""
    precision: Precision | None = None
    """The only one that it can run in, as an engine or an fp16 graph has."""
    caveat: str | None = None
    """What its user should know."""
    run: Path | None = None
    """The folder that was named, if it was a folder."""
    unfinished: str | None = None
    """How far `run` got, such as "step 16 of 100,000", if its training is not complete."""
    requested_ranges: RequestedRanges = INFER_RANGES
    """What `read_model` needs to read `source` again."""
    range_note: str | None = None
    """The value ranges that were inferred for a third-party graph, and why."""


def read_model(source: Path, name: str, requested_ranges: RequestedRanges = INFER_RANGES) -> Model:
    suffix = source.suffix.lower()
    if suffix == ".onnx":
        return _read_onnx(source, name, requested_ranges)
    reject_requested_ranges(source, requested_ranges)
    return _read_engine(source, name) if suffix in ENGINE_SUFFIXES else _read_weights(source, name)


def _read_weights(source: Path, name: str) -> Model:
    def convert_checkpoint(destination: Path) -> None:
        from cyclegan_export.models.foreign.convert import convert

        convert(source, destination, scale)

    if _is_ours(source):
        path, content = _pin(
            lambda: remembered_digest(source), ".safetensors", partial(shutil.copyfile, source)
        )
    else:
        check_options(source)
        scale = training_scale(source)
        path, content = _pin(
            lambda: _joined(remembered_digest(source), scale), ".safetensors", convert_checkpoint
        )
    card = read_card(path)
    assert card is not None
    channels = card.spec.in_channels, card.spec.out_channels
    return Model(
        name, source, path, "weights", card, *channels, content, _direction(source, card), card.scale
    )


def _is_ours(source: Path) -> bool:
    with source.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    return is_safetensors and read_card(source) is not None


def _read_onnx(source: Path, name: str, requested: RequestedRanges) -> Model:
    path, content = _pin(lambda: _onnx_digest(source), ".onnx", partial(_adopt, source, requested), requested)
    facts = json.loads(cached(["facts", path.name], ".json", partial(_write_facts, path)).read_text())
    card = facts["card"] and Card.from_json(facts["card"])
    scale = card.scale if card else facts["short_side"] and Scale(int(facts["short_side"]))
    range_note = None
    if facts["ranges"]:
        input_range, output_range, evidence = json.loads(facts["ranges"])
        ranges = IoRanges(tuple(input_range), tuple(output_range))
        # With the default ranges the digest is the file's, which existing outputs are marked with.
        if ranges != DEFAULT_RANGES:
            content = _joined(content, *ranges)
        if evidence:
            range_note = (
                f"Inferred --input-range {format_range(ranges.input)} "
                f"--output-range {format_range(ranges.output)} for {source.name}: {evidence}."
            )
    return Model(
        name,
        source,
        path,
        "onnx",
        card,
        facts["in_channels"],
        facts["out_channels"],
        content,
        _direction(source, card),
        scale,
        facts["precision"],
        facts["caveat"],
        requested_ranges=requested,
        range_note=range_note,
    )


def _adopt(source: Path, requested: RequestedRanges, destination: Path) -> None:
    import onnx_ir as ir

    from cyclegan_export.backends.ort_backend import OrtBackend
    from cyclegan_export.export.foreign_onnx import adopt

    ir.save(adopt(source, lambda graph: OrtBackend(graph, threads=cores()).run, requested), destination)


def _write_facts(adopted: Path, destination: Path) -> None:
    """What a Model needs of a graph, so that later runs need not import onnx."""
    import onnx_ir as ir

    from cyclegan_export.export.foreign_onnx import NOTE_KEY, RANGES_KEY, SCALE_KEY
    from cyclegan_export.export.half import is_half

    model = ir.load(adopted)
    inputs, outputs = model.graph.inputs[0].shape, model.graph.outputs[0].shape
    assert inputs is not None
    assert outputs is not None
    facts = {
        "card": model.metadata_props.get(METADATA_KEY),
        "short_side": model.metadata_props.get(SCALE_KEY),
        "caveat": model.metadata_props.get(NOTE_KEY),
        "ranges": model.metadata_props.get(RANGES_KEY),
        "in_channels": inputs[3],
        "out_channels": outputs[3],
        "precision": "fp16" if is_half(model) else None,
    }
    destination.write_text(json.dumps(facts))


def _onnx_digest(source: Path) -> str:
    """A hash of the graph and of the files beside it that hold its weights."""
    graph = source.read_bytes()
    # Protobuf spells each such reference as the key "location", a length and the file's name.
    references = re.finditer(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff].)", graph, re.DOTALL)
    names = set()
    for found in references:
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
        names.add(graph[found.end() : found.end() + length].decode(errors="replace"))
    files = [source.parent / name for name in sorted(names)]
    return _joined(hashlib.sha256(graph).hexdigest(), *(digest(file) for file in files if file.is_file()))


def _read_engine(source: Path, name: str) -> Model:
    from cyclegan_export.export.engine_file import engine_facts

    facts = engine_facts(source)
    card, channels = facts.card, (facts.in_channels, facts.out_channels)
    direction, scale = _direction(source, card), card.scale if card else None
    return Model(
        name, source, source, "engine", card, *channels, digest(source), direction, scale, facts.precision
    )


class _ReplacedError(Exception):
    pass


def _pin(
    fingerprint: Callable[[], str], suffix: str, make: Callable[[Path], object], *settings: object
) -> tuple[Path, str]:
    """What `make` derives from a file that a live training run may replace, and that file's fingerprint.

    `settings` are the other inputs of `make`, for the cache key.
    """

    def make_from_the_same_file(destination: Path) -> None:
        make(destination)
        if fingerprint() != before:
            raise _ReplacedError

    for _ in range(ATTEMPTS):
        before = fingerprint()
        try:
            return cached(["model", before, *settings], suffix, make_from_the_same_file), before
        except _ReplacedError:
            continue
    raise ModelError("The model's file keeps changing while it is read. Wait for whatever is writing it.")


def _joined(content: str, *more: object) -> str:
    return hashlib.sha256(repr((content, more)).encode()).hexdigest() if any(more) else content


def _direction(source: Path, card: Card | None) -> Direction | None:
    """What the card says, else what the file's name says."""
    said = (card.origin.get("direction") if card else None) or source.name.partition(".")[0]
    if said not in DIRECTIONS and (network := source.name.partition("_net_")[2]):
        # Any epoch's G_A has the direction of the last one's.
        said = {file.name.partition("_net_")[2]: d for d, file in generators_in(source.parent).items()}.get(
            network, ""
        )
    return next((direction for direction in DIRECTIONS if direction == said), None)
