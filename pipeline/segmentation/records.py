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
        members["confidence"] = encode_png(_reduced(percent, config.confidence_scale))

    count = len(classes)
    histograms, sums = np.zeros((count, BINS), np.int64), np.zeros((2, count))
    planes = [plane.ravel() for plane in (prediction.mask, percent, prediction.confidence, prediction.entropy)]
    for start in range(0, percent.size, _PIXELS_AT_ONCE):
        ids, bins, *values = (plane[start : start + _PIXELS_AT_ONCE] for plane in planes)
        ids = ids.astype(np.intp)
        histograms += np.bincount(ids * BINS + bins, minlength=count * BINS).reshape(count, BINS)
        sums += [np.bincount(ids, weights, count) for weights in values]

    pixels, (confidence, entropy) = histograms.sum(1).tolist(), sums.tolist()
    by_class = [
        {"class_id": n, "class": classes[n]} | _statistics(pixels[n], confidence[n], entropy[n], histograms[n])
        for n in range(count)
        if pixels[n]
    ]
    return Record(members, _statistics(percent.size, sum(confidence), sum(entropy), histograms.sum(0)), by_class)


def _reduced(plane: np.ndarray, scale: float) -> np.ndarray:
    size = [max(1, round(side * scale)) for side in plane.shape[::-1]]
    return plane if scale == 1 else np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BOX))


def _statistics(pixels: int, confidence: float, entropy: float, histogram: np.ndarray) -> dict[str, Any]:
    mean = (confidence / pixels + 0.5) / CONFIDENCE_STEPS  # half a step undoes the rounding down
    return {"pixels": pixels, "confidence": mean, "entropy": entropy / pixels, "histogram": histogram}
