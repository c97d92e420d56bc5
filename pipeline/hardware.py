"""A worker's device and its place among the others. The device chooses kernels and settings, never the logic."""

import ctypes
import os
import platform
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from ..storage.errors import UserError

T = TypeVar("T")
Precision = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


GPU_MICRO_BATCH = 8
CPU_BATCH_PIXELS = 1 << 17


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

    @property
    def has_compiler(self) -> bool:
        """Triton builds its launchers with the system's C compiler."""
        return bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))

    def precision(self, asked: Precision | None) -> Precision:
        """bf16 only on instructions made for it: emulated, it is slower than fp32."""
        if self.is_gpu:
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return asked or ("bf16" if has_bf16 else "fp16" if self.is_gpu else "fp32")

    def micro_batch(self, asked: int | None, crop: int) -> int:
        """One large crop keeps a CPU as busy as several do, in less memory."""
        return asked or (GPU_MICRO_BATCH if self.is_gpu else max(1, CPU_BATCH_PIXELS // crop**2))

    def autocast(self, precision: Precision) -> AbstractContextManager[Any]:
        return torch.autocast(
            self.device.type, None if precision == "fp32" else DTYPES[precision], enabled=precision != "fp32"
        )

    def upload(self, arrays: Sequence[np.ndarray]) -> Tensor:
        """The arrays, stacked on the device. A GPU copies them from pinned memory while it does its earlier work."""
        kind = torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype
        staged = torch.empty(len(arrays), *arrays[0].shape, dtype=kind, pin_memory=self.is_gpu)
        np.stack(arrays, out=staged.numpy())
        if not self.is_gpu:
            return staged
        computing, copying = torch.cuda.current_stream(self.device), _copy_stream(self.device)
        with torch.cuda.stream(copying):
            tensor = staged.to(self.device, non_blocking=True)
        computing.wait_stream(copying)
        tensor.record_stream(computing)
        return tensor

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        """Start copying to the host. The function that is returned waits for that, and for no later work."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        done = torch.cuda.current_stream(self.device).record_event() if self.is_gpu else None

        def wait() -> list[np.ndarray]:
            if done is not None:
                done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all workers, in place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def share(self, tensor: Tensor) -> None:
        """Give every worker rank 0's values."""
        if self.count > 1:
            dist.broadcast(own := tensor.contiguous(), 0)
            tensor.copy_(own)

    def joined(self, rows: Tensor, own: range, count: int) -> Tensor:
        """All workers' rows in order, where this one has the rows `own` of `count`."""
        every = rows.new_zeros(count, *rows.shape[1:])
        every[own.start : own.stop] = rows
        return self.total(every)

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in rank order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the system, and faulting them in again takes a seventh of a CPU's step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 64 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
