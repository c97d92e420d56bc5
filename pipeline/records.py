"""One image's rows for the tables of statistics, from its predictions counted by class and confidence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..storage.statistics import BINS, Statistics, bin_of

UNJUDGED, WRONG, RIGHT = 1, 2, 3  # how many of the histograms of all, judged and correct predictions each is in


def tables(
    prediction: Any, ids: Sequence[int], histograms: np.ndarray, sums: np.ndarray, classes: Sequence[str]
) -> Statistics:
    """For the classes `ids`: (1 or 3, N, BINS) all, judged and correct predictions; (2, N) confidence and entropy."""
    every, *truth = histograms.astype(np.int32)
    names = [{"class_id": number, "class": classes[number]} for number in ids]
    rows = {
        "images": [_means(sums.sum(1), every.sum(0))],
        "classes": [own | _means(sums[:, n], every[n]) for n, own in enumerate(names)],
        "embeddings": [{"embedding": prediction.embedding, "thumbnail": prediction.thumbnail}],
    }
    if truth:
        rows["truth"] = [own | {"judged": truth[0][n], "correct": truth[1][n]} for n, own in enumerate(names)]
    return rows


def listed_tables(
    prediction: Any,
    found: Sequence[tuple[int, float, float]],
    verdicts: Sequence[int] | None,
    classes: Sequence[str],
) -> Statistics:
    """From each prediction's class, confidence and entropy, and its verdict where the truth is known."""
    ids = sorted({class_id for class_id, *_ in found})
    histograms, sums = np.zeros((1 if verdicts is None else 3, len(ids), BINS), np.int32), np.zeros((2, len(ids)))
    for number, (class_id, confidence, entropy) in enumerate(found):
        depth = UNJUDGED if verdicts is None else verdicts[number]
        histograms[:depth, ids.index(class_id), bin_of(confidence)] += 1
        sums[:, ids.index(class_id)] += confidence, entropy
    return tables(prediction, ids, histograms, sums, classes)


def _means(sums: np.ndarray, histogram: np.ndarray) -> dict[str, Any]:
    """An image in which nothing was found counts as surely empty."""
    (confidence, entropy), count = sums.tolist(), int(histogram.sum())
    means = {"confidence": confidence / count, "entropy": entropy / count} if count else {"confidence": 1, "entropy": 0}
    return {"count": count, "histogram": histogram} | means
