"""Matching boxes to the truth, image by image, and COCO's average precision from that, by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle
from pycocotools.cocoeval import COCOeval

from ...storage.index import Sample
from ...storage.targets import Box, decode_boxes
from ..records import RIGHT, UNJUDGED, WRONG

IOUS = np.linspace(0.5, 0.95, 10)


class Scored(NamedTuple):
    """One image, in 18 bytes a box. pycocotools' own matching would hold a kilobyte for each."""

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
    counts, order = np.bincount(true_ids, minlength=len(classes)), np.argsort(ids, kind="stable")
    by_class = np.split(order, np.searchsorted(ids[order], np.arange(1, len(classes))))
    precision = _precision([(sure[own], judged[own].T, count) for own, count in zip(by_class, counts, strict=True)])
    named = {"ap": precision.mean(0), "ap50": precision[0], "ap75": precision[5]}
    rows = [
        {"class": name} | {key: float(named[key][n]) for key in ("ap", "ap50")} | {"boxes": int(counts[n])}
        for n, name in enumerate(classes)
    ]
    return {key: float(own.sum() / max(1, np.count_nonzero(counts))) for key, own in named.items()} | {"classes": rows}


def _precision(classes: list[tuple[np.ndarray, np.ndarray, int]]) -> np.ndarray:
    """(IOUS, K) from each class's scores, verdicts and number of true boxes, which go in as one image's."""
    evaluation: Any = COCOeval(iouType="bbox")
    own = evaluation._paramsEval = evaluation.params
    own.imgIds, own.catIds, own.areaRng, own.maxDets = [0], list(range(len(classes))), own.areaRng[:1], [1 << 62]
    evaluation.evalImgs = [
        {"dtScores": sure, "dtMatches": judged == RIGHT, "dtIgnore": judged == UNJUDGED, "gtIgnore": np.zeros(count)}
        for sure, judged, count in classes
    ]
    with redirect_stdout(io.StringIO()):
        evaluation.accumulate()
    return 100 * evaluation.eval["precision"][..., 0, 0].mean(1).clip(min=0)  # it is negative without a true box
