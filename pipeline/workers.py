"""The workers of `label` and `eval`. Each handles one shard at a time and knows nothing of the cluster."""

import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import chain
from threading import Lock
from typing import Any

import torch
from torch import nn

from ..models.openvino import CompiledNetwork, is_available
from ..models.weights import read_weights
from ..storage.dataset import Dataset
from ..storage.errors import BadImageError, UserError
from ..storage.index import Sample, read_samples
from ..storage.labels import LabelsRecord, write_labels_shard
from ..storage.location import Location
from ..storage.pools import Unit
from ..storage.runs import file_digest
from .config import Config
from .hardware import DTYPES, Precision, Worker, reuse_freed_memory
from .inference import Tally, evaluate, predict_all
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


class Labeler:
    """Two threads may call it: one then reads or uploads while the other has the network."""

    def __init__(self, model: ModelFile, config: Config, output: Location, job: LabelsRecord) -> None:
        self._worker = Worker.alone(config.device)
        self.predictor = load_predictor(model, config, self._worker)
        self._config, self._output, self._job = config, output, job
        self._turn = Lock()
        self.on_progress: Callable[[int], object] = lambda images: None

    def __call__(self, unit: Unit) -> dict[str, str]:
        """Label one shard. Returns the images that were skipped, with reasons."""
        samples = read_samples(self._output, unit.rows)
        return self._label(chain([next(samples)], samples), self._output, unit.number)

    def trial(self, unit: Unit) -> tuple[float, float, str]:
        """Label into a temporary folder. Returns the seconds and the bytes for each image, and the kind of device."""
        samples = list(read_samples(self._output, unit.rows))
        with tempfile.TemporaryDirectory() as folder:
            self._label(iter(samples[:8]), Location(folder), 0)  # the first passes are slow
            began = time.monotonic()
            self._label(iter(samples), Location(folder), 0)
            seconds, size = time.monotonic() - began, sum(file.size for file in Location(folder).walk())
        return seconds / len(samples), size / len(samples), self._worker.device.type

    def _label(self, samples: Iterator[Sample], output: Location, number: int) -> dict[str, str]:
        job, task = self._job, TASKS[self._job.task]
        outcomes = predict_all(
            self.predictor,
            samples,
            lambda p, s: task.record(p, s.parts.get("truth"), job.classes, self._config),
            self._worker.cpus,
        )
        reported_at = 0.0
        with write_labels_shard(output, number, job) as shard, self._turn:
            for sample, outcome in outcomes:
                if isinstance(outcome, BadImageError):
                    shard.skipped[sample.row.name] = (str(outcome), sample.row.stamp)
                else:
                    shard.add(sample, outcome)
                if time.monotonic() - reported_at > 0.1:
                    reported_at = time.monotonic()
                    self.on_progress(len(shard.rows) + len(shard.skipped))
        return {name: reason for name, (reason, _) in shard.skipped.items()}


class Evaluator:
    def __init__(self, model: ModelFile, config: Config, dataset: Dataset) -> None:
        self._worker = Worker.alone(config.device)
        self._predictor = load_predictor(model, config, self._worker)
        self._card, self._dataset = model.card, dataset

    def __call__(self, rows: range) -> Tally:
        card, samples = self._card, self._dataset.samples(rows, self._dataset.manifest.labeled_parts)
        return evaluate(TASKS[card.task], self._predictor, samples, card.classes, self._worker.cpus)
