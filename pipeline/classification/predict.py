"""From an image to its class, and how that is scored and stored."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...storage.index import Sample
from ...storage.statistics import Record, Statistics
from ..config import Config
from ..predictor import Predictor
from ..records import RIGHT, WRONG, listed_tables
from .views import squared


class Prediction(NamedTuple):
    class_id: int
    confidence: float
    entropy: float
    embedding: np.ndarray
    thumbnail: np.ndarray


class ClassPredictor(Predictor):
    def prepare(self, image: np.ndarray) -> np.ndarray:
        return squared(image, self._card.crop)

    def batch_size(self, height: int, width: int) -> int:
        return self._most if self._worker.is_gpu else min(self._most, 4 * super().batch_size(height, width))

    def _predict(self, images: Tensor) -> Callable[[], Iterable[Any]]:
        with self._worker.autocast(self._precision):
            logits, embeddings = self._network.predict(images.float())
        shares = logits.flatten(1).float().softmax(1)
        confidence, class_id = shares.max(1)
        return self._download(Prediction, [class_id, confidence, torch.special.entr(shares).sum(1)], embeddings, images)


def tally(prediction: Prediction, sample: Sample, classes: Sequence[str]) -> Counter[tuple[int, bool]]:
    """Images by true class, and by whether they are right."""
    truth = int(sample.parts["cls"])
    return Counter([(truth, truth == int(prediction.class_id))])


def scores(counts: Counter[tuple[int, bool]], classes: Sequence[str]) -> dict[str, Any]:
    right, wrong = (np.array([counts[number, flag] for number in range(len(classes))]) for flag in (True, False))
    images = right + wrong
    by_class = 100 * right / np.maximum(images, 1)
    return {
        "top1": float(100 * right.sum() / images.sum()),
        "balanced_top1": float(by_class[images > 0].mean()),
        "classes": [
            {"class": name, "top1": float(own), "images": int(count)}
            for name, own, count in zip(classes, by_class, images, strict=True)
        ],
    }


def statistics(prediction: Prediction, truth: bytes | None, classes: Sequence[str]) -> Statistics:
    found = (int(prediction.class_id), round(float(prediction.confidence), 4), float(prediction.entropy))
    return listed_tables(
        prediction, [found], None if truth is None else [RIGHT if int(truth) == found[0] else WRONG], classes
    )


def record(prediction: Prediction, truth: bytes | None, classes: Sequence[str], config: Config) -> Record:
    members = {"cls": b"%d" % prediction.class_id}
    members |= {"confidence": b"%.4f" % prediction.confidence} if config.confidence_scale else {}
    return Record(members, statistics(prediction, truth, classes))
