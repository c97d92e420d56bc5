"""ST++'s measure of a pseudo-label's reliability: how little the mask changed while its model trained."""

from collections.abc import Sequence

import numpy as np

from ..storage.index import Row, read_samples
from ..storage.location import Location
from ..storage.readings import mask_of


def agreement(first: np.ndarray, second: np.ndarray) -> float:
    """The mIoU of two masks, over the classes that at least one of them shows."""
    hits = np.bincount(first[first == second], minlength=256)
    unions = np.bincount(first.ravel(), minlength=256) + np.bincount(second.ravel(), minlength=256) - hits
    return float((hits[unions > 0] / unions[unions > 0]).mean())


def stability(masks: Sequence[np.ndarray]) -> float:
    """The earlier masks' mean agreement with the last."""
    return float(np.mean([agreement(mask, masks[-1]) for mask in masks[:-1]]))


def stabilities(by_snapshot: Sequence[tuple[Location, list[Row]]]) -> list[float]:
    """For the same images in each snapshot's labels."""
    streams = [read_samples(root, rows) for root, rows in by_snapshot]
    return [stability([mask_of(sample, 0) for sample in samples]) for samples in zip(*streams, strict=True)]
