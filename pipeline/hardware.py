"""A worker's device and its place among the others. The device chooses kernels and settings, never the logic."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

T = TypeVar("T")
Precision = Literal["fp32", "bf16"]


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@dataclass(frozen=True)
class Worker:
    device: torch.device = field(default_factory=default_device)
    cpus: int = field(default_factory=lambda: min(torch.get_num_threads(), os.cpu_count() or 1))
    rank: int = 0
    count: int = 1

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def precision(self, asked: Precision | None) -> Precision:
        """bf16 only on instructions made for it: emulated, it is slower than fp32."""
        if self.is_gpu:
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return asked or ("bf16" if has_bf16 else "fp32")

    def micro_batch(self, asked: int | None) -> int:
        return asked or (8 if self.is_gpu else 2)

    def autocast(self, precision: Precision) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=precision == "bf16")

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy to the device without waiting for it."""
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.is_gpu else tensor

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all workers, in place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in rank order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values
