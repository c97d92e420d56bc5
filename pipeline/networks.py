"""From a weights file to a network on its device, ready to predict."""

from typing import Any

import torch
from torch import nn

from ..models.openvino import CompiledNetwork, is_available
from ..models.weights import read_weights
from ..storage.errors import UserError
from ..storage.location import Location
from ..storage.runs import file_digest
from .config import Config
from .hardware import DTYPES, Precision, Worker, reuse_freed_memory
from .model_files import ModelFile
from .predictor import Predictor
from .tasks import TASKS


def load_tensors(model: ModelFile) -> dict[str, torch.Tensor]:
    with model.location.reading() as path:
        if file_digest(Location(str(path))) != model.digest:
            raise UserError(f"{model.location} changed after the job started. Use a copy while its run is training.")
        return read_weights(path)


def load_network(model: ModelFile) -> Any:
    with torch.random.fork_rng(devices=[]):
        network = TASKS[model.card.task].network(model.card)
    try:
        network.load_state_dict(load_tensors(model))
    except RuntimeError as error:
        raise UserError(f"{model.location} does not hold the network that it names: {str(error)[:300]}") from error
    return network.requires_grad_(False).eval()


def placed(network: nn.Module, worker: Worker, precision: Precision) -> nn.Module:
    """Move a network that only predicts to its device."""
    network.to(worker.device, memory_format=torch.channels_last)  # type: ignore
    for layer in network.modules():  # once, where autocast would round these weights on every call
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            layer.to(DTYPES[precision])
    return network


def load_predictor(model: ModelFile, config: Config, worker: Worker) -> Predictor:
    reuse_freed_memory()
    network: Any = load_network(model)
    config.views(model.card)
    precision = worker.precision(config.precision)
    if config.compile and not worker.is_gpu and is_available() and precision != "fp16" and network.encoder.is_traceable:
        network = CompiledNetwork(network, precision == "bf16", torch.get_num_threads())
    else:
        placed(network, worker, precision)
        for block in network.encoder.blocks if config.compile and worker.is_gpu and worker.has_compiler else ():
            block.compile(dynamic=True)
    return TASKS[model.card.task].predictor(network, model.card, config, worker)
