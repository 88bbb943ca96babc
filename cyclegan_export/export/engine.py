"""Building engines with TensorRT 10, TensorRT 11 or TensorRT-RTX."""

from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from cyclegan_export.errors import CheckError, UnavailableError
from cyclegan_export.export.profile import Profile
from cyclegan_export.machine import format_install_command

FULL, RTX = "TensorRT", "TensorRT-RTX"
PACKAGES = {FULL: "tensorrt", RTX: "tensorrt_rtx"}
OLDEST_MAJOR_VERSION = 10


class TensorRt:
    """One flavour's bindings, and a logger that keeps its errors: its calls fail with only None or False."""

    def __init__(self, flavour: str, api: Any) -> None:
        self.flavour, self.api = flavour, api
        self.version: str = api.__version__
        errors: list[str] = []

        class Logger(api.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, msg: str) -> None:
                if severity in (api.ILogger.Severity.INTERNAL_ERROR, api.ILogger.Severity.ERROR):
                    errors.append(msg)

        self._errors, self.logger = errors, Logger()

    def __str__(self) -> str:
        return f"{self.flavour} {self.version}"

    def reason(self) -> str:
        """Why the last call failed. The first error logged is the cause; the others follow from it."""
        first = self._errors[0].strip().rstrip(".") if self._errors else "it logged no reason"
        self.forget_errors()
        return first

    def forget_errors(self) -> None:
        self._errors.clear()

    def require(self, capability: str) -> None:
        """TensorRT-RTX builds only for the compute capabilities that it has a name for."""
        if self.flavour == RTX and _target(capability) not in self.api.ComputeCapability.__members__:
            names = [name[2:] for name in self.api.ComputeCapability.__members__ if name.startswith("SM")]
            raise UnavailableError(
                f"{self} builds for compute capability {', '.join(f'{n[:-1]}.{n[-1]}' for n in names)}, "
                f"not {capability}. On that GPU, use TensorRT: {format_install_command('tensorrt')}"
            )


def load_tensorrt(flavour: str | None = None) -> TensorRt:
    """The flavour asked for; by default TensorRT, and TensorRT-RTX where only that is installed."""
    wanted = [flavour] if flavour else list(PACKAGES)
    for name in wanted:
        package = PACKAGES[name]
        try:
            api = import_module(package)
        except (ImportError, OSError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == package:
                continue
            raise UnavailableError(
                f"{name} is installed but does not load ({error}). Reinstall it."
            ) from error
        if name == FULL and int(api.__version__.split(".")[0]) < OLDEST_MAJOR_VERSION:
            raise UnavailableError(
                f"{name} {api.__version__} is too old. Run: {format_install_command('--upgrade', package)}"
            )
        return _shared(name, api)
    raise UnavailableError(
        f"{wanted[0]} is not installed. Run: {format_install_command(PACKAGES[wanted[0]].replace('_', '-'))}"
    )


@cache
def _shared(flavour: str, api: ModuleType) -> TensorRt:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    return TensorRt(flavour, api)


def build_engine(trt: TensorRt, graph: Path, profile: Profile, capability: str) -> bytes:
    """A plain engine, in the precision of `graph`. TensorRT proper builds for the current CUDA device."""
    trt.require(capability)
    trt.forget_errors()
    api = trt.api
    try:
        builder = api.Builder(trt.logger)
    except TypeError as error:  # How the bindings report a constructor that failed.
        raise UnavailableError(f"{trt} cannot start: {trt.reason()}. Update the NVIDIA driver.") from error

    def failure(reason: str) -> CheckError:
        return CheckError(
            f"{trt} cannot build an engine for the shape {profile}: {reason}. "
            "Try smaller pictures, or --backend ort."
        )

    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, trt.logger)
    if not parser.parse(graph.read_bytes()):
        raise CheckError(f"{trt} cannot read this model: {parser.get_error(0).desc()}. Use --backend ort.")

    config = builder.create_builder_config()
    config.clear_flag(api.BuilderFlag.TF32)
    if trt.flavour == RTX:
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(getattr(api.ComputeCapability, _target(capability)), 0):
            raise failure(trt.reason())

    entry = network.get_input(0)
    is_uint8 = entry.dtype == api.DataType.UINT8
    channels = entry.shape[3 if is_uint8 else 1]
    shapes = profile.least, profile.usual, profile.most
    sizes = builder.create_optimization_profile()
    sizes.set_shape(entry.name, *(shape.dims(channels, "uint8" if is_uint8 else "float") for shape in shapes))
    if config.add_optimization_profile(sizes) < 0:
        raise failure(trt.reason())

    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise failure(trt.reason())
    return bytes(engine)


def _target(capability: str) -> str:
    return "SM" + capability.replace(".", "")
