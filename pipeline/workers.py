"""The workers of `label` and `eval`. Each handles one shard at a time and knows nothing of the cluster."""

import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import chain
from threading import Lock

from ..storage.dataset import Dataset
from ..storage.errors import BadImageError
from ..storage.index import Sample, read_samples
from ..storage.labels import LabelsRecord, write_labels_shard
from ..storage.location import Location
from ..storage.pools import Unit
from .config import Config
from .hardware import Worker
from .inference import Tally, evaluate, predict_all
from .model_files import ModelFile
from .networks import load_predictor
from .tasks import TASKS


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
