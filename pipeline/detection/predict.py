"""From an image to its boxes, and what labelling stores of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ...models.detector import detections
from ...storage.statistics import Record, Statistics
from ...storage.targets import Box, decode_boxes, encode_boxes
from ..config import Config
from ..predictor import Predictor
from ..records import listed_tables
from ..views import resized
from .scores import verdicts
from .views import long_side


class Prediction(NamedTuple):
    boxes: Any  # (N, 6) as shares of the image's sides, until `restore` makes them a list of Box, best first
    embedding: np.ndarray
    thumbnail: np.ndarray


class BoxPredictor(Predictor):
    def prepare(self, image: np.ndarray) -> np.ndarray:
        scale = long_side(image.shape[:2], self._card.crop) / max(image.shape[:2])
        return resized(image, (max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))))

    def restore(self, prediction: Prediction, width: int, height: int) -> Prediction:
        rows = prediction.boxes.astype(float)
        corners = (rows[:, :4].clip(0, 1) * [width, height, width, height]).round(2)
        is_whole = (corners[:, :2] < corners[:, 2:]).all(1)
        ids, boxes, scores = (own[is_whole].tolist() for own in (rows[:, 4].astype(int), corners, rows[:, 5].round(4)))
        return prediction._replace(boxes=list(map(Box, ids, map(tuple, boxes), scores)))

    def _predict(self, images: Tensor) -> Callable[[], Iterable[Any]]:
        (height, width), multiple = images.shape[2:], max(32, self._card.architecture.patch)
        multiple -= multiple % self._card.architecture.patch
        with self._worker.autocast(self._precision):
            whole = F.pad(images, (0, -width % multiple, 0, -height % multiple))
            looks, embeddings = self._network.look(whole, self._card.proposals)
        sides = embeddings.new_tensor([width, height, width, height])
        found = (detections(scores, boxes) for _, scores, boxes in looks)
        rows = [torch.column_stack([own.boxes / sides, own.classes, own.scores]) for own in found]
        return self._download(Prediction, [pad_sequence(rows, batch_first=True)], embeddings, images)


def statistics(prediction: Prediction, truth: bytes | None, classes: Sequence[str]) -> Statistics:
    """A box's entropy is that of its being there or not. It is right where it overlaps by half."""
    scores = np.array([box.score for box in prediction.boxes]).clip(max=1 - 1e-6)
    entropies = -scores * np.log(scores) - (1 - scores) * np.log1p(-scores)
    found = [(box.class_id, box.score, own) for box, own in zip(prediction.boxes, entropies.tolist(), strict=True)]
    judged = None if truth is None else verdicts(prediction.boxes, decode_boxes(truth))[:, 0].tolist()
    return listed_tables(prediction, found, judged, classes)


def record(prediction: Prediction, truth: bytes | None, classes: Sequence[str], config: Config) -> Record:
    return Record({"boxes": encode_boxes(prediction.boxes)}, statistics(prediction, truth, classes))
