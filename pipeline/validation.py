"""Scoring a run's models, and describing the best one's predictions where the truth is known."""

from dataclasses import dataclass
from functools import cached_property, reduce
from operator import iadd

import numpy as np
import torch
from torch import nn

from ..storage.dataset import Dataset
from ..storage.errors import check_bad_share
from ..storage.references import Reference
from ..storage.statistics import statistics_table
from .config import Config
from .hardware import Worker
from .inference import Tally, evaluate
from .plan import Plan
from .sampling import worker_slots
from .tasks import TASKS

EMBEDDED = 256  # labelled images, evenly spread, that a pool's are compared with


@dataclass
class Validator:
    """Every worker calls it at the same steps, and takes a share of the images."""

    plan: Plan
    worker: Worker
    precision: str

    def score(self, model: nn.Module) -> Tally:
        val = self.plan.val
        assert val is not None
        tally = self._visit(model, val, np.arange(len(val)))
        check_bad_share(tally.skipped, len(val), self._config.max_bad)
        return tally

    def reference(self, model: nn.Module, validated: Tally | None) -> Reference:
        labeled = self.plan.labeled
        rows = np.setdiff1d(np.arange(len(labeled)), self.plan.left_out[0])
        rows = rows[np.linspace(0, len(rows) - 1, min(EMBEDDED, len(rows))).astype(int)]
        tables = {"labeled_embeddings": statistics_table("embeddings", self._visit(model, labeled, rows).statistics)}
        if validated and self.plan.is_held_out:
            tables |= {kind: statistics_table(kind, validated.statistics) for kind in ("images", "truth", "embeddings")}
        return Reference(self._config.views(self.plan.card), tables)

    @cached_property
    def _config(self) -> Config:
        return self.plan.config.model_copy(update={"precision": self.precision})

    def _visit(self, model: nn.Module, dataset: Dataset, rows: np.ndarray) -> Tally:
        card, worker, was_training = self.plan.card, self.worker, model.training
        task, own = TASKS[card.task], worker_slots(len(rows), 1, worker.rank, worker.count)
        predictor = task.predictor(model.eval(), card, self._config, worker)
        samples = dataset.samples(rows[own.start : own.stop].tolist(), dataset.manifest.labeled_parts)
        with torch.compiler.set_stance("force_eager"):  # compiled blocks know only the crop's shape
            tally = evaluate(task, predictor, samples, card.classes, worker.cpus, dataset.manifest.kind.target)
        model.train(was_training)
        return reduce(iadd, worker.gather(tally), Tally())
