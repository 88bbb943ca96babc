"""The processes that `torchrun` started, or this one alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from cyclegan_export.backends.devices import resolve_device


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes the run."""
        return self.index == 0

    def in_step(self, networks: nn.Module) -> nn.Module:
        """`networks`, with gradients averaged over the processes."""
        return networks if self.count == 1 else DistributedDataParallel(networks)

    def gather(self, value: Any) -> list[Any]:
        """Each process's `value`. It travels between the hosts, so no device is waited for."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values


ALONE = Ranks()


def device_name(asked: str) -> str:
    """Under `torchrun`, each process of a machine takes a GPU of its own."""
    if asked in ("auto", "cuda") and resolve_device(asked).type == "cuda":
        return f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return asked


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield ALONE
        return
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
