"""A worker's device and its place among the others. The device chooses kernels and settings, never the logic."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from ..storage.errors import UserError

T = TypeVar("T")
Precision = Literal["fp32", "bf16"]


GPU_MICRO_BATCH = 8
CPU_MICRO_BATCH = 2


@dataclass(frozen=True)
class Worker:
    device: torch.device
    rank: int = 0
    count: int = 1

    @staticmethod
    def alone(device: str | None) -> "Worker":
        if device == "gpu" and not torch.cuda.is_available():
            raise UserError(
                "device=gpu was asked for, and torch finds no CUDA device. Check the driver, or leave it out."
            )
        is_gpu = device != "cpu" and torch.cuda.is_available()
        return Worker(torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu"))

    @property
    def cpus(self) -> int:
        """Threads for decoding and encoding. A GPU's worker reserves one CPU, and uses what its machine has."""
        return min(8, os.cpu_count() or 1) if self.is_gpu else min(8, torch.get_num_threads())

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
        return asked or (GPU_MICRO_BATCH if self.is_gpu else CPU_MICRO_BATCH)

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
