"""mIoU and its relatives, from a confusion matrix summed over the whole set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...storage.images import decode_plane
from ...storage.index import Sample
from ...storage.targets import IGNORE


def confusion(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """(K, K) pixel counts, by true class and then by predicted class."""
    pairs = truth.astype(np.uint16) * np.uint16(classes) + predicted
    return np.bincount(pairs[truth != IGNORE], minlength=classes * classes).reshape(classes, classes)


def tally(prediction: Any, sample: Sample, classes: Sequence[str]) -> np.ndarray:
    return confusion(prediction.mask, np.asarray(decode_plane(sample.parts["mask"])), len(classes))


def scores(matrix: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Percentages. As in the published results, `miou` counts a class that neither side shows as 0."""
    hits = np.diag(matrix)
    unions = matrix.sum(0) + matrix.sum(1) - hits
    ious = 100 * hits / np.maximum(unions, 1)
    return {
        "miou": float(ious.mean()),
        "miou_present": float(ious.sum() / max(1, np.count_nonzero(unions))),
        "pixel_accuracy": float(100 * hits.sum() / max(1, matrix.sum())),
        "classes": [
            {"class": name, "iou": float(iou), "pixels": int(pixels)}
            for name, iou, pixels in zip(classes, ious, matrix.sum(1), strict=True)
        ],
    }


def change_scores(matrix: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Most pixels are unchanged, so only the IoU of all the others says much."""
    own, changed = scores(matrix, classes), matrix.sum() - matrix[0, 0]
    headline = {"changed_iou": float(100 * matrix[1:, 1:].sum() / max(1, changed))}
    return headline | {"overall_accuracy": own["pixel_accuracy"], "miou": own["miou"], "classes": own["classes"]}
