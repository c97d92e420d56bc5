"""The workers of `label` and `eval`. Each handles one shard at a time and knows nothing of the cluster."""

from collections.abc import Callable

import torch
from safetensors.torch import load_file
from torch import nn

from ..storage.dataset import Dataset
from ..storage.errors import BadImageError, UserError
from ..storage.index import index_rows, read_samples
from ..storage.labels import LabelsRecord, write_labels_shard
from ..storage.location import Location
from ..storage.pools import Unit
from ..storage.runs import file_digest
from .config import Config
from .hardware import Worker
from .inference import Tally, evaluate, predict_all
from .model_files import ModelFile
from .tasks import TASKS, Predictor


def load_network(model: ModelFile) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        network = TASKS[model.card.task].network(model.card)
    with model.location.reading() as path:
        if file_digest(Location(str(path))) != model.digest:
            raise UserError(f"{model.location} changed after the job started. Use a copy while its run is training.")
        network.load_state_dict(load_file(path))
    return network.requires_grad_(False).eval()


def load_predictor(model: ModelFile, config: Config, worker: Worker) -> Predictor:
    network = load_network(model).to(worker.device, memory_format=torch.channels_last)  # type: ignore
    if worker.precision(config.precision) == "bf16":
        for layer in network.modules():  # once, where autocast would round these weights on every call
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
                layer.bfloat16()
    return TASKS[model.card.task].predictor(network, model.card, config, worker)


class Labeler:
    def __init__(self, model: ModelFile, config: Config, output: Location, job: LabelsRecord) -> None:
        self._worker = Worker()
        self._predictor = load_predictor(model, config, self._worker)
        self._config, self._output, self._job = config, output, job
        self.on_progress: Callable[[int], None] = lambda images: None

    def __call__(self, unit: Unit) -> dict[str, str]:
        """Label one shard. Returns the images that were skipped, with reasons."""
        job, task = self._job, TASKS[self._job.task]
        samples = read_samples(self._output, index_rows(unit.rows, ["image"]))
        outcomes = predict_all(
            self._predictor, samples, lambda p, _: task.record(p, job.classes, self._config), self._worker.cpus
        )
        with write_labels_shard(self._output, unit.number, job) as shard:
            for sample, outcome in outcomes:
                if isinstance(outcome, BadImageError):
                    shard.skipped[sample.row.name] = (str(outcome), sample.row.stamp)
                else:
                    shard.add(sample, outcome)
                self.on_progress(len(shard.rows) + len(shard.skipped))
        return {name: reason for name, (reason, _) in shard.skipped.items()}


class Evaluator:
    def __init__(self, model: ModelFile, config: Config, dataset: Dataset) -> None:
        self._worker = Worker()
        self._predictor = load_predictor(model, config, self._worker)
        self._card, self._dataset = model.card, dataset

    def __call__(self, rows: range) -> Tally:
        card = self._card
        return evaluate(TASKS[card.task], self._predictor, self._dataset, rows, card.classes, self._worker.cpus)
