"""Summaries of a labelled pool's statistics, one shard in memory at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from ..storage.errors import UserError
from ..storage.statistics import BINS, matrix

COLUMNS = ["class_id", "count", "confidence", "entropy", "histogram"]


def threshold_bin(threshold: float) -> int:
    """The first confidence bin that a threshold keeps."""
    if not 0 <= threshold < 1 or abs(threshold * BINS - round(threshold * BINS)) > 1e-6:
        raise UserError(f"--threshold {threshold:g} is not a whole percent from 0 to 0.99. Write it as in 0.95.")
    return round(threshold * BINS)


def summarise(tables: Iterable[pa.Table], classes: list[str], threshold: float, units: str) -> dict[str, Any]:
    """`tables` have one row for each image and class."""
    first_kept, count = threshold_bin(threshold), len(classes)
    histograms, sums = np.zeros((count, BINS), np.int64), np.zeros((5, count))
    for table in tables:
        ids, pixels, confidence, entropy = (table[name].to_numpy() for name in COLUMNS[:4])
        bins = matrix(table, "histogram")
        histograms += csr_array((np.ones(len(ids), np.int64), (ids, np.arange(len(ids)))), (count, len(ids))) @ bins
        weights = (None, pixels, pixels * confidence, pixels * entropy, bins[:, first_kept:].sum(1))
        sums += [np.bincount(ids, weight, count) for weight in weights]
    total = sums.sum(1)
    by_class = [
        {"class": name, "images": int(own[0]), "percent": 100 * float(own[1] / max(1, total[1]))} | _means(own)
        for name, own in zip(classes, sums.T, strict=True)
    ]
    overall = {units: int(total[1]), "threshold": threshold} | _means(total)
    return overall | {
        "classes": by_class,
        "histogram": histograms.sum(0).tolist(),
        "class_histograms": histograms.tolist(),
    }


def _means(sums: np.ndarray) -> dict[str, float | None]:
    _, pixels, confidence, entropy, kept = sums.tolist()
    totals = {"confidence_percent": 100 * confidence, "entropy": entropy, "kept_percent": 100 * kept}
    return {name: total / pixels if pixels else None for name, total in totals.items()}
