"""Whether the installed torch can use a GPU. An old GPU or driver is detected without importing it."""

import runpy
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from cyclegan_export.backends.cuda import driver
from cyclegan_export.progress import Progress

TORCH_ADVICE = "Install a torch build for this GPU and driver (https://pytorch.org/get-started)"


@cache
def get_torch_cuda_version() -> str | None:
    """`torch.version.cuda`. The package's version number does not include it on every platform."""
    spec = find_spec("torch")
    assert spec is not None
    assert spec.origin is not None
    version: str | None = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return version


def find_torch_incompatibility(gpu: driver.GpuInfo) -> str | None:
    """Why torch cannot run a kernel on `gpu`. `torch.cuda.device_count()` counts such GPUs too."""
    if reason := driver.find_incompatibility(gpu, "torch", get_torch_cuda_version()):
        return reason
    import torch

    architectures = torch.cuda.get_arch_list()
    if not any(_supports_capability(architecture, gpu.capability) for architecture in architectures):
        return f"{gpu.describe_capability()}, and this torch was built for {', '.join(architectures)}"
    return None


def can_torch_use_first_gpu(progress: Progress) -> bool:
    """Whether `--device auto` is cuda:0 for torch. Warns if that GPU exists and is unusable."""
    gpus = driver.list_gpus()
    if gpus and (reason := find_torch_incompatibility(gpus[0])):
        progress.warn(f"Using the CPU, because {reason}. {TORCH_ADVICE}, or pass --device cpu.")
        return False
    return bool(gpus)


def _supports_capability(architecture: str, capability: tuple[int, int]) -> bool:
    """Machine code (sm_86) runs on later minor versions, and PTX (compute_86) on every later GPU."""
    kind, _, number = architecture.partition("_")
    major, minor = divmod(int(number.rstrip("af")), 10)
    return (major, minor) <= capability and (kind == "compute" or major == capability[0])
