"""The task seam: what a sample and a prediction are, and how they are scored and stored."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import nn

from ..models.segmenter import Segmenter
from ..models.weights import ModelCard
from ..storage.index import Sample
from ..storage.statistics import Record, Statistics
from .config import Config
from .hardware import Worker
from .loader import WeakView
from .segmentation import predict, probe, records, scores, views


class Predictor(Protocol):
    def batch_size(self, height: int, width: int) -> int:
        """How many images of this size it likes to get at once."""
        ...

    def __call__(self, images: Sequence[np.ndarray]) -> Iterable[Any]: ...


@dataclass(frozen=True)
class Task:
    network: Callable[[ModelCard], Any]
    weak_view: WeakView
    warm_start: Callable[..., None]  # fits the probe of a pretrained network, before the first step
    predictor: Callable[[nn.Module, ModelCard, Config, Worker], Predictor]
    tally: Callable[[Any, Sample, Sequence[str]], Any]  # one prediction against its truth; tallies add up
    scores: Callable[[Any, Sequence[str]], dict[str, Any]]
    main_score: str  # higher is better
    statistics: Callable[[Any, bytes | None, Sequence[str]], Statistics]  # of a prediction, with any stored truth
    record: Callable[[Any, bytes | None, Sequence[str], Config], Record]


TASKS = {
    "segmentation": Task(
        network=Segmenter,
        weak_view=views.weak_view,
        warm_start=probe.warm_start,
        predictor=predict.Predictor,
        tally=scores.tally,
        scores=scores.scores,
        main_score="miou",
        statistics=records.statistics,
        record=records.record,
    ),
}
