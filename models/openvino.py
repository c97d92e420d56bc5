"""A trained network run by OpenVINO, whose fused kernels are the fastest for prediction on x86 CPUs."""

import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn


def is_available() -> bool:
    """It is installed with Labelmill on x86 Linux."""
    return find_spec("openvino") is not None


class CompiledNetwork:
    """Takes a float32 network, and some seconds. It then serves batches and images of any size."""

    def __init__(self, network: Any, in_bf16: bool, threads: int) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore  # or merely importing OpenVINO sends a usage report
        openvino: Any = import_module("openvino")
        with warnings.catch_warnings(action="ignore"):  # the tracer's, about sizes that are the same for every image
            side = network.patch if network.patch > 1 else 32
            example = torch.zeros(2, network.channels, 4 * side, 5 * side)
            graph = openvino.convert_model(
                _Predicting(network), example_input=example, input=[-1, network.channels, -1, -1]
            )
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if in_bf16 else "f32",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # or a machine's workers would all take the same cores
        }
        self._request = openvino.Core().compile_model(graph, "CPU", options).create_infer_request()
        self._turn = Lock()  # a request has one set of outputs

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with self._turn:
            logits, embeddings = map(torch.from_numpy, self._request.infer([images.contiguous().numpy()]).to_tuple())
        return logits.movedim(-1, 1), embeddings


class _Predicting(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, embeddings = self.network.predict(images)
        return logits.permute(0, 2, 3, 1), embeddings  # classes last is how logits are made and how they are read
