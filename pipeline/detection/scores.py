"""Matching boxes to the truth, and COCO's average precision. It is pycocotools' result, in 18 bytes a box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from ...storage.index import Sample
from ...storage.targets import Box, decode_boxes
from ..records import RIGHT, UNJUDGED, WRONG

IOUS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)


class Scored(NamedTuple):
    """One image."""

    key: str
    true_classes: np.ndarray
    classes: np.ndarray  # of the boxes that were found
    scores: np.ndarray
    verdicts: np.ndarray


def verdicts(found: Sequence[Box], truth: Sequence[Box]) -> np.ndarray:
    """(N, IOUS). Best first, each takes the free true box of its class that it overlaps most, if that is enough.

    One that only an ignored box explains is not judged.
    """
    if not found or not truth:
        return np.full((len(found), len(IOUS)), WRONG, np.int8)
    truth = truth[::-1]  # the later of two equal overlaps wins
    ours, theirs = (np.array([(*box.box, box.class_id) for box in boxes], float) for boxes in (found, truth))
    for boxes in (ours, theirs):
        boxes[:, 2:4] -= boxes[:, :2]
    is_ignored, every = np.array([box.ignore for box in truth]), np.arange(len(IOUS))
    overlaps: Any = rle.iou(ours[:, :4], theirs[:, :4], is_ignored.astype(np.uint8))  # type: ignore
    overlaps *= ours[:, 4:] == theirs[:, 4]
    result = np.where((overlaps * is_ignored).max(1)[:, None] >= IOUS, np.int8(UNJUDGED), np.int8(WRONG))
    is_free = np.tile(~is_ignored, (len(IOUS), 1))
    for row in np.flatnonzero(overlaps.max(1) >= IOUS[0]):
        best = (free := overlaps[row] * is_free).argmax(1)
        takes = free[every, best] >= IOUS
        is_free[takes, best[takes]], result[row, takes] = False, RIGHT
    return result


def tally(prediction: Any, sample: Sample, classes: Sequence[str]) -> list[Scored]:
    found, truth = prediction.boxes, decode_boxes(sample.parts["boxes"])
    ids = (np.array([box.class_id for box in own if not box.ignore], np.int32) for own in (truth, found))
    sure = np.array([box.score for box in found], np.float32)
    return [Scored(sample.row.key, next(ids), next(ids), sure, verdicts(found, truth))]


def scores(images: list[Scored], classes: Sequence[str]) -> dict[str, Any]:
    """Percentages, over the classes that have a true box."""
    _, *columns = zip(*sorted(images, key=lambda image: image.key), strict=True)  # ties between scores go by order
    true_ids, ids, sure, judged = map(np.concatenate, columns)
    counts, order = np.bincount(true_ids, minlength=len(classes)), np.lexsort((-sure, ids))
    precision = np.zeros((len(IOUS), len(classes)))
    for number, own in enumerate(np.split(order, np.searchsorted(ids[order], np.arange(1, len(classes))))):
        if counts[number]:
            precision[:, number] = [_average_precision(column, counts[number]) for column in judged[own].T]
    named = {"ap": precision.mean(0), "ap50": precision[0], "ap75": precision[5]}
    rows = [
        {"class": name} | {key: float(named[key][n]) for key in ("ap", "ap50")} | {"boxes": int(counts[n])}
        for n, name in enumerate(classes)
    ]
    return {key: float(own.sum() / max(1, np.count_nonzero(counts))) for key, own in named.items()} | {"classes": rows}


def _average_precision(judged: np.ndarray, true_boxes: int) -> float:
    """Of one class's verdicts, best first: the mean, over the recalls, of the best precision from there on."""
    places = np.flatnonzero(judged[judged != UNJUDGED] == RIGHT) + 1
    hits = np.arange(1, len(places) + 1)
    best = np.maximum.accumulate(np.append(hits / places, 0)[::-1])[::-1]
    return 100 * float(best[np.searchsorted(hits / true_boxes, RECALLS)].mean())
