"""What labelling stores for one image: its mask, its confidence map, and its statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...storage.images import encode_png
from ...storage.labels import BINS, Record
from ...storage.masks import PALETTE
from ..config import Config
from .predict import CONFIDENCE_STEPS, Prediction

_PIXELS_AT_ONCE = 1 << 22  # bincount widens what it is given to 8 bytes a pixel


def record(prediction: Prediction, classes: Sequence[str], config: Config) -> Record:
    percent = (prediction.confidence // (CONFIDENCE_STEPS // BINS)).astype(np.uint8)
    members = {"mask": encode_png(prediction.mask, PALETTE)}
    if config.confidence_scale:
        size = [max(1, round(side * config.confidence_scale)) for side in percent.shape[::-1]]
        members["confidence"] = encode_png(np.asarray(Image.fromarray(percent).resize(size, Image.Resampling.BOX)))

    count = len(classes)
    histograms, sums = np.zeros((count, BINS), np.int64), np.zeros((2, count))
    for start in range(0, percent.size, _PIXELS_AT_ONCE):
        ids, bins, *values = (
            x.ravel()[start : start + _PIXELS_AT_ONCE] for x in (prediction.mask, percent, *prediction[1:])
        )
        ids = ids.astype(np.intp)
        histograms += np.bincount(ids * BINS + bins, minlength=count * BINS).reshape(count, BINS)
        sums += [np.bincount(ids, weights, count) for weights in values]

    present = np.flatnonzero(histograms.sum(1)).tolist()
    by_class = [{"class_id": n, "class": classes[n]} | _statistics(histograms[n], sums[:, n]) for n in present]
    return Record(members, _statistics(histograms.sum(0), sums.sum(1)), by_class)


def _statistics(histogram: np.ndarray, sums: np.ndarray) -> dict[str, Any]:
    pixels = int(histogram.sum())
    confidence = (sums[0] / pixels + 0.5) / CONFIDENCE_STEPS  # half a step undoes the rounding down
    return {"pixels": pixels, "confidence": confidence, "entropy": sums[1] / pixels, "histogram": histogram}
