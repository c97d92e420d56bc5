"""A trained network run by OpenVINO, whose fused kernels are the fastest for prediction on x86 CPUs."""

import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from .catalog import PATCH


class _ChannelsLast(nn.Module):
    """That is how the logits are made and how they are read, so they need no reordering."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).permute(0, 2, 3, 1)


def is_available() -> bool:
    """It is installed with Labelmill on x86 Linux."""
    return find_spec("openvino") is not None


def compile_network(network: nn.Module, in_bf16: bool, threads: int) -> Callable[[Tensor], Tensor]:
    """Takes a float32 network, and some seconds. The result serves batches and images of any size."""
    sys.modules["openvino_telemetry"] = None  # type: ignore  # with it, merely importing OpenVINO sends a usage report
    openvino: Any = import_module("openvino")
    with warnings.catch_warnings(action="ignore"):  # the tracer's, about sizes that are the same for every image
        example = torch.zeros(2, 3, 4 * PATCH, 5 * PATCH)
        graph = openvino.convert_model(_ChannelsLast(network), example_input=example, input=[-1, 3, -1, -1])
    options = {
        "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # or a machine's workers would all take the same cores
    }
    request = openvino.Core().compile_model(graph, "CPU", options).create_infer_request()
    return lambda images: torch.from_numpy(request.infer([images.contiguous().numpy()])[0]).movedim(-1, 1)
