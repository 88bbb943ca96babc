"""`cgx export`: each direction's ONNX file and engine, checked before they are kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from cyclegan_export.backends.ort_backend import OrtBackend
from cyclegan_export.errors import CheckError, DeviceMemoryError, ModelError, UsageError
from cyclegan_export.export.engine_file import EngineFacts
from cyclegan_export.export.half import to_half
from cyclegan_export.export.to_onnx import save, to_onnx
from cyclegan_export.export.trtexec import probe_shape, trtexec_script
from cyclegan_export.export.variant import Variant
from cyclegan_export.files import digest
from cyclegan_export.machine import cores
from cyclegan_export.models.card import Direction
from cyclegan_export.prepare import export_folder
from cyclegan_export.prepare.cache import cached
from cyclegan_export.prepare.engines import Builder
from cyclegan_export.prepare.find import BUNDLED
from cyclegan_export.prepare.fitted import SAMPLES, check_profile, to_io, with_pixel_io
from cyclegan_export.prepare.graphs import portable_graph
from cyclegan_export.prepare.memory import pixels_that_fit
from cyclegan_export.prepare.model import Model
from cyclegan_export.prepare.parity import Parity, check_parity, open_reference, probe
from cyclegan_export.progress import SILENT, Progress


@dataclass(frozen=True)
class Exported:
    """One ONNX file or engine."""

    model: str
    direction: Direction
    path: Path
    parity: Parity | None = None
    """None for one that failed, and for an engine built without a GPU."""
    failure: str | None = None
    """Why it was not written."""


def export_models(
    models: Mapping[Direction, Model],
    variant: Variant,
    folder: Path | None = None,
    builder: Builder | None = None,
    progress: Progress = SILENT,
) -> list[Exported]:
    """Export each direction, with an engine if there is a `builder`. A failure does not stop the rest."""
    exports = [
        _Export(direction, model, variant, export_folder.choose_folder(model, folder), builder, progress)
        for direction, model in models.items()
    ]
    for export in exports:
        export.refuse_what_cannot_work()
        if folder is None:
            export.refuse_a_namesakes_folder()
    return [result for export in exports for result in export.run()]


@dataclass(frozen=True)
class _Export:
    direction: Direction
    model: Model
    variant: Variant
    folder: Path
    builder: Builder | None
    progress: Progress

    @property
    def stem(self) -> str:
        return self.variant.stem(self.direction)

    @property
    def onnx(self) -> Path:
        return self.folder / f"{self.stem}.onnx"

    @property
    def engine(self) -> Path | None:
        if self.builder is None:
            return None
        target = "" if self.builder.gpu else f".sm{self.builder.capability.replace('.', '')}"
        return self.folder / f"{self.stem}{target}.engine"

    def refuse_what_cannot_work(self) -> None:
        model, fix = self.model, "Name the run or the weights that it came from"
        if model.kind == "engine":
            raise UsageError(f"{model.name} is an engine, and nothing can be exported from one. {fix}.")
        if model.kind == "onnx":
            if self.variant.io == "float":
                raise UsageError(f"--io float needs weights, and {model.name} is an ONNX file. {fix}.")
            if self.variant.precision == "fp32" and model.precision == "fp16":
                raise UsageError(f"{model.name} is already in fp16. {fix}, or add --fp16.")
            if self.onnx.exists() and self.onnx.samefile(model.source):
                raise UsageError(f"{self.onnx} would replace the model itself. Name another folder with -o.")
        count, height, width = probe_shape(self.variant)
        # The reference takes up to two pictures, while ONNX Runtime still holds the memory of its batch.
        at_once = count + min(count, len(SAMPLES)) if self.variant.profile.is_fixed else 1
        if at_once * height * width > pixels_that_fit(model.card.spec if model.card else None):
            raise UsageError(
                f"Checking the shape {count}x{height}x{width} needs more memory than this machine has free. "
                "Give a smaller --shape, or export on a larger machine."
            )
        export_folder.refuse_foreign_files(self.folder, self.stem, self.engine)

    def refuse_a_namesakes_folder(self) -> None:
        """A single file's default folder goes by its name, and many a model is called latest_net_G.pth."""
        is_single_file = self.model.run is None and self.model.name != BUNDLED
        if is_single_file and export_folder.of_other_weights(self.folder, self.direction, self.model):
            raise UsageError(
                f"{self.folder} holds the export of another model of this name. "
                "Name a new folder with -o, or that one to replace it."
            )

    def run(self) -> list[Exported]:
        self.progress.note(f"Exporting {self.onnx.name} from {self.model.name}.")
        graph = exported_graph(self.model, self.variant)
        try:
            results = [Exported(self.model.name, self.direction, self.onnx, self._keep_graph(graph))]
        except (CheckError, OSError) as error:
            return [Exported(self.model.name, self.direction, self.onnx, failure=str(error))]
        if self.builder and self.engine:
            try:
                parity = self._keep_engine(graph, self.builder, self.engine)
                results.append(Exported(self.model.name, self.direction, self.engine, parity))
            except (CheckError, DeviceMemoryError, ModelError, OSError) as error:
                results.append(Exported(self.model.name, self.direction, self.engine, failure=str(error)))
        for file in export_folder.of_other_weights(self.folder, self.direction, self.model):
            self.progress.warn(f"{file} is from other weights than {self.onnx.name}. Export it again too.")
        for file in export_folder.outdated_engines(self.onnx):
            self.progress.warn(f"{file} is from an earlier {self.onnx.name}. Build it again, or delete it.")
        return results

    def _keep_graph(self, graph: Path) -> Parity:
        model, variant = self.model, self.variant
        run = with_pixel_io(OrtBackend(graph, threads=cores()).run, variant.io)
        if variant.profile.is_fixed:
            parity = check_profile(run, model, variant.precision, variant.profile)
        else:
            parity = check_parity(run, model, variant.precision)

        count, height, width = probe_shape(variant)
        picture = probe(SAMPLES[0], height, width, model.in_channels)[None]
        given, expected = (
            to_io(np.repeat(pixels, count, axis=0), variant.io)
            for pixels in (picture, open_reference(model)(picture))
        )
        contents = {
            ".onnx": graph.read_bytes(),
            ".trtexec.sh": trtexec_script(self.stem, variant, model.in_channels).encode(),
            ".probe-input.raw": given.tobytes(),
            ".probe-output.raw": expected.tobytes(),
        }
        layout = {"dtype": str(given.dtype), "input_shape": given.shape, "output_shape": expected.shape}
        facts = {
            "model": model.digest,
            "precision": variant.precision,
            "parity": str(parity),
            "probe": layout,
        }
        if self.onnx in export_folder.of_other_weights(self.folder, self.direction, model):
            self.progress.note(f"Replacing {self.onnx}, which was exported from other weights.")
        export_folder.write_export(self.folder, self.stem, contents, facts)
        return parity

    def _keep_engine(self, graph: Path, builder: Builder, engine: Path) -> Parity | None:
        model, variant = self.model, self.variant
        built = builder.build(graph, variant.profile, self.progress)
        parity = None
        if builder.gpu:
            _, parity = builder.load(built, variant.profile, variant.io, model, variant.precision)
        facts = EngineFacts(
            flavour=builder.trt.flavour,
            version=builder.trt.version,
            capability=builder.capability,
            profile=variant.profile,
            precision=variant.precision,
            io=variant.io,
            in_channels=model.in_channels,
            out_channels=model.out_channels,
            checked=parity is not None,
            sha256=digest(built),
            onnx=self.onnx.name,
            onnx_sha256=digest(graph),
            command=" ".join(["cgx export", *variant.flags, "--engine"]),
            card=model.card,
        )
        export_folder.write_engine(engine, built.read_bytes(), facts.to_json())
        return parity


def exported_graph(model: Model, variant: Variant) -> Path:
    """The variant's graph, in the cache and not yet checked."""
    if variant.io == "uint8":
        base = portable_graph(model)
    else:
        base = cached(
            ["float", model.path.name], ".onnx", lambda to: save(to_onnx(model.path, io="float"), to)
        )

    def make(destination: Path) -> None:
        graph = ir.load(base)
        if variant.profile.is_fixed:
            shape = variant.profile.usual
            graph.graph.inputs[0].shape = ir.Shape(shape.dims(model.in_channels, variant.io))
            graph.graph.outputs[0].shape = ir.Shape(shape.dims(model.out_channels, variant.io))
        save(to_half(graph) if variant.precision == "fp16" else graph, destination)

    is_base = variant.precision == "fp32" and not variant.profile.is_fixed
    return base if is_base else cached(["export", base.name, variant], ".onnx", make)
