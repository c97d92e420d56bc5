"""COCO's average precision, by pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ...storage.exports import coco_object
from ...storage.index import Sample
from ...storage.targets import Box, decode_boxes

Scored = tuple[str, list[Box], list[Box]]  # an image's key, its true boxes, and those that were found


def tally(prediction: Any, sample: Sample, classes: Sequence[str]) -> list[Scored]:
    return [(sample.row.key, decode_boxes(sample.parts["boxes"]), prediction.boxes)]


def scores(images: list[Scored], classes: Sequence[str]) -> dict[str, Any]:
    """Percentages, over the classes that have a true box."""
    images = sorted(images, key=lambda image: image[0])  # ties between scores go by order
    with redirect_stdout(io.StringIO()):
        truth, found = (_coco([own[side] for own in images], len(classes)) for side in (1, 2))
        evaluation: Any = COCOeval(truth, found, "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = 100 * evaluation.eval["precision"][..., 0, 0].mean(1)  # (IoU thresholds, K), negative without a box
    named = {"ap": precision.mean(0), "ap50": precision[0], "ap75": precision[5]}
    counts = np.bincount([box.class_id for own in images for box in own[1] if not box.ignore], minlength=len(classes))
    rows = [
        {"class": name} | {key: max(0.0, float(named[key][n])) for key in ("ap", "ap50")} | {"boxes": int(counts[n])}
        for n, name in enumerate(classes)
    ]
    means = {key: float(own[counts > 0].sum() / max(1, np.count_nonzero(counts))) for key, own in named.items()}
    return means | {"classes": rows}


def _coco(images: list[Any], classes: int) -> COCO:
    coco: Any = COCO()
    boxes = (coco_object(box) | {"image_id": number} for number, own in enumerate(images) for box in own)
    coco.dataset = {
        "images": [{"id": number} for number in range(len(images))],
        "categories": [{"id": number} for number in range(classes)],
        "annotations": [box | {"id": number} for number, box in enumerate(boxes, 1)],
    }
    coco.createIndex()
    return coco
