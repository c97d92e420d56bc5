"""What labelling stores for one image: its mask, its confidence map, and its statistics."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ...storage.images import decode_plane, encode_png
from ...storage.masks import PALETTE
from ...storage.statistics import BINS, Record, Statistics
from ...storage.targets import IGNORE
from ..config import Config
from ..records import tables
from .predict import CONFIDENCE_STEPS, Prediction

_PIXELS_AT_ONCE = 1 << 22  # bincount widens what it is given to 8 bytes a pixel


def record(prediction: Prediction, truth: bytes | None, classes: Sequence[str], config: Config) -> Record:
    members = {"mask": encode_png(prediction.mask, PALETTE)}
    if config.confidence_scale:
        members["confidence"] = encode_png(_reduced(_percent(prediction.confidence), config.confidence_scale))
    return Record(members, statistics(prediction, truth, classes))


def statistics(prediction: Prediction, truth: bytes | None, classes: Sequence[str]) -> Statistics:
    count, (height, width) = len(classes), prediction.mask.shape
    histograms, sums = np.zeros((3, count, BINS), np.int64), np.zeros((2, count))  # of all, judged and correct pixels
    true_ids = None if truth is None else np.asarray(decode_plane(truth)).ravel()
    for start in range(0, height * width, _PIXELS_AT_ONCE):
        some = slice(start, start + _PIXELS_AT_ONCE)
        ids, *values = (plane.ravel()[some] for plane in (prediction.mask, prediction.confidence, prediction.entropy))
        ids = ids.astype(np.intp)
        cells = ids * BINS + _percent(values[0])
        counted = (
            [cells] if true_ids is None else [cells, cells[true_ids[some] != IGNORE], cells[true_ids[some] == ids]]
        )
        for histogram, own in zip(histograms, counted, strict=False):
            histogram += np.bincount(own, minlength=count * BINS).reshape(count, BINS)
        sums += [np.bincount(ids, weights, count) for weights in values]

    pixels = histograms[0].sum(1)
    sums[0] = (sums[0] + pixels / 2) / CONFIDENCE_STEPS  # half a step undoes the rounding down
    ids = np.flatnonzero(pixels).tolist()
    return tables(prediction, ids, histograms[: 1 if truth is None else 3, ids], sums[:, ids], classes)


def _percent(confidence: np.ndarray) -> np.ndarray:
    return (confidence // (CONFIDENCE_STEPS // BINS)).astype(np.uint8)


def _reduced(plane: np.ndarray, scale: float) -> np.ndarray:
    size = [max(1, round(side * scale)) for side in plane.shape[::-1]]
    return plane if scale == 1 else np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BOX))
