"""The least time in which this machine could do a network's multiplications as they are written."""

import timeit
from functools import cache, partial

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from cyclegan_export.machine import cores
from cyclegan_export.models.spec import GeneratorSpec
from cyclegan_export.models.weights import build_generator
from grid.jobs import Size

GEMM_SIDE = 2048
CHANNELS = 256


def floor_seconds(spec: GeneratorSpec, sizes: list[Size]) -> float:
    return sum(width * height for width, height in sizes) * flops_a_pixel(spec) / flops_a_second()


@cache
def flops_a_pixel(spec: GeneratorSpec) -> float:
    side = 2 * spec.least_size
    with torch.no_grad():
        generator = build_generator(spec)
        with FlopCounterMode(display=False) as counter:
            generator(torch.zeros(1, spec.in_channels, side, side))
    return counter.get_total_flops() / side**2


@cache
def flops_a_second() -> float:
    """The best of three libraries: which of them uses all of a CPU's vector lanes depends on its maker."""
    torch.set_num_threads(cores())
    matrices = torch.rand(2, GEMM_SIDE, GEMM_SIDE)
    maps = torch.rand(1, CHANNELS, GEMM_SIDE // 16 + 2, GEMM_SIDE // 16 + 2)
    maps, kernel = (
        each.contiguous(memory_format=torch.channels_last)
        for each in (maps, torch.rand(CHANNELS, CHANNELS, 3, 3))
    )
    works = [
        (GEMM_SIDE**3, partial(torch.matmul, *matrices)),
        (GEMM_SIDE**3, partial(np.matmul, *matrices.numpy())),
        (kernel.numel() * (GEMM_SIDE // 16) ** 2, partial(torch.conv2d, maps, kernel)),
    ]
    return max(2 * products / min(timeit.repeat(work, number=1, repeat=8)) for products, work in works)
