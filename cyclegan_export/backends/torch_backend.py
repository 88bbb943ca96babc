"""The `torch` backend."""

from pathlib import Path

import torch
from torch import Tensor, nn

from cyclegan_export.backends import Backend, Precision
from cyclegan_export.backends.devices import DTYPES, convert_memory_errors, resolve_device, working_on
from cyclegan_export.images import Pixels
from cyclegan_export.models.pixels import PixelContract
from cyclegan_export.models.weights import load_generator


class TorchBackend:
    """The PyTorch module as it is. In fp32 on the CPU this is the reference for every parity check."""

    def __init__(self, weights: Path, device: str = "cpu", precision: Precision = "fp32") -> None:
        self.device = resolve_device(device)
        self.dtype = DTYPES[precision]
        generator = load_generator(weights)
        with convert_memory_errors(self.device):
            self.module: nn.Module = PixelContract(generator, generator.spec).to(self.device)

    def __call__(self, pixels: Pixels) -> Pixels:
        with convert_memory_errors(self.device):
            result: Pixels = self._from_host(pixels).numpy()
        return result

    def _from_host(self, pixels: Pixels) -> Tensor:
        with working_on(self.device):
            return self.forward(torch.tensor(pixels, device=self.device)).cpu()

    def forward(self, pixels: Tensor) -> Tensor:
        """Translate a batch that is already on the device."""
        reduced = self.dtype != torch.float32
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype, reduced, cache_enabled=False):
            result: Tensor = self.module(pixels)
        return result.contiguous()


def open_torch(weights: Path, device: str, precision: Precision, optimized: bool = True) -> Backend:
    """The `torch` backend for this device. `optimized` applies to CUDA: see CudaBackend."""
    if resolve_device(device).type != "cuda":
        return TorchBackend(weights, device, precision)
    from cyclegan_export.backends.cuda.backend import CudaBackend

    return CudaBackend(weights, device, precision, optimized=optimized)
