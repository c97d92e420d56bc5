"""The task seam: what a sample and a prediction are, and how they are learnt, scored and stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from ..models.classifier import Classifier
from ..models.detector import Detector
from ..models.segmenter import Segmenter
from ..models.weights import ModelCard
from ..storage.index import Sample
from ..storage.statistics import Record, Statistics
from . import probe
from .classification import losses as class_losses
from .classification import predict as classes
from .classification import views as class_views
from .config import Config
from .detection import losses as box_losses
from .detection import predict as boxes
from .detection import scores as box_scores
from .detection import views as box_views
from .loader import WeakView
from .predictor import Predictor
from .segmentation import losses, predict, records, scores, slices, views


@dataclass(frozen=True)
class Task:
    network: Callable[[ModelCard], Any]
    weak_view: WeakView
    # What methods are made of: `labeled_term` and `stored_term`, and where a teacher labels pixels or whole images,
    # `pseudo_labels`, `strong_term` and `weak_term`.
    terms: ModuleType
    probe: probe.Targets | None  # what a linear classifier is fitted to, before the first step
    predictor: type[Predictor]
    tally: Callable[[Any, Sample, Sequence[str]], Any]  # one prediction against its truth; tallies add up
    scores: Callable[[Any, Sequence[str]], dict[str, Any]]
    statistics: Callable[[Any, bytes | None, Sequence[str]], Statistics]  # of a prediction, with any stored truth
    record: Callable[[Any, bytes | None, Sequence[str], Config], Record]


_SEGMENTATION = Task(
    network=Segmenter,
    weak_view=views.weak_view,
    terms=losses,
    probe=probe.MASKS,
    predictor=predict.MaskPredictor,
    tally=scores.tally,
    scores=scores.scores,
    statistics=records.statistics,
    record=records.record,
)
TASKS = {
    "segmentation": _SEGMENTATION,
    "change": replace(_SEGMENTATION, scores=scores.change_scores),
    "medical": replace(_SEGMENTATION, weak_view=slices.weak_view, tally=slices.tally, scores=slices.scores),
    "classification": Task(
        network=Classifier,
        weak_view=class_views.weak_view,
        terms=class_losses,
        probe=probe.CLASSES,
        predictor=classes.ClassPredictor,
        tally=classes.tally,
        scores=classes.scores,
        statistics=classes.statistics,
        record=classes.record,
    ),
    "detection": Task(
        network=Detector,
        weak_view=box_views.weak_view,
        terms=box_losses,
        probe=None,
        predictor=boxes.BoxPredictor,
        tally=box_scores.tally,
        scores=box_scores.scores,
        statistics=boxes.statistics,
        record=boxes.record,
    ),
}
