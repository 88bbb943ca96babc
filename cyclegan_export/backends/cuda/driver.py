"""What the NVIDIA driver reports, queried without importing torch."""

import ctypes
import sys
from functools import cache
from typing import NamedTuple

CUDA_SUCCESS = 0
CAPABILITY_ATTRIBUTES = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
MIN_CAPABILITY_SINCE_CUDA_13 = 7, 5


class GpuInfo(NamedTuple):
    name: str
    capability: tuple[int, int]
    driver_cuda_major: int
    """The newest major CUDA version that the driver runs."""

    def describe_capability(self) -> str:
        return "the {} has compute capability {}.{}".format(self.name, *self.capability)


@cache
def list_gpus() -> tuple[GpuInfo, ...]:
    """Each NVIDIA GPU that this process may use, in the order of cuda:N."""
    # Unlike NVML, the driver applies CUDA_VISIBLE_DEVICES and numbers the devices as torch does.
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return ()
    count, version, device, major, minor = (ctypes.c_int() for _ in range(5))
    if driver.cuInit(0) != CUDA_SUCCESS or driver.cuDeviceGetCount(ctypes.byref(count)) != CUDA_SUCCESS:
        return ()
    driver.cuDriverGetVersion(ctypes.byref(version))
    gpus, name = [], ctypes.create_string_buffer(256)
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        for value, attribute in zip((major, minor), CAPABILITY_ATTRIBUTES, strict=True):
            driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        gpus.append(GpuInfo(name.value.decode(), (major.value, minor.value), version.value // 1000))
    return tuple(gpus)


def find_incompatibility(gpu: GpuInfo, library: str, cuda_version: str | None) -> str | None:
    """Why `library`, built for `cuda_version`, cannot use `gpu`, or None if its CUDA version can."""
    if not cuda_version:
        return f"this build of {library} has no CUDA"
    cuda_major = int(cuda_version.partition(".")[0])
    if cuda_major >= 13 and gpu.capability < MIN_CAPABILITY_SINCE_CUDA_13:
        return f"{gpu.describe_capability()}, and {library}'s CUDA {cuda_version} needs 7.5 or later"
    if gpu.driver_cuda_major < cuda_major:
        return (
            f"the NVIDIA driver supports CUDA {gpu.driver_cuda_major}, "
            f"and {library}'s CUDA {cuda_version} needs a newer driver"
        )
    return None
