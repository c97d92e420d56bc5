"""What medical slices do differently: their weak view, and Dice by volume."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

from ...storage.images import decode_plane
from ...storage.index import Sample
from ...storage.targets import IGNORE
from ...storage.volumes import slice_pixels, volume_of
from . import scores as pixel_scores

MOST_DEGREES = 20


def weak_view(
    sample: Sample, crop: int, rng: np.random.Generator, rescale: float = 1, mirror: bool = True
) -> dict[str, np.ndarray]:
    """The whole slice at the crop's size: half of the time turned by right angles and mirrored, else maybe tilted."""
    planes = {"image": cv2.resize(slice_pixels(sample.parts), (crop, crop)), "mask": np.zeros((crop, crop), np.uint8)}
    for part in sample.parts.keys() & {"mask", "confidence"}:
        planes[part] = np.asarray(decode_plane(sample.parts[part]).resize((crop, crop), Image.Resampling.NEAREST))
    degrees = 0
    if mirror and rng.random() < 0.5:
        turns, axis = int(rng.integers(4)), int(rng.integers(2))
        planes = {part: np.ascontiguousarray(np.flip(np.rot90(plane, turns), axis)) for part, plane in planes.items()}
    elif rng.random() < 0.5:
        degrees = int(rng.integers(-MOST_DEGREES, MOST_DEGREES))
    matrix = cv2.getRotationMatrix2D(((crop - 1) / 2, (crop - 1) / 2), degrees, rescale ** rng.uniform(-1, 1))
    matrix[:, 2] += (rescale - 1) * crop * rng.uniform(-0.25, 0.25, 2)
    image = cv2.warpAffine(planes.pop("image"), matrix, (crop, crop))
    return {"image": image[..., None]} | {
        part: cv2.warpAffine(plane, matrix, (crop, crop), flags=cv2.INTER_NEAREST, borderValue=(IGNORE,))
        for part, plane in planes.items()
    }


def tally(prediction: Any, sample: Sample, classes: Sequence[str]) -> list[tuple[str, np.ndarray]]:
    """The slice's volume, and (3, K) voxels: right, predicted and true."""
    matrix = pixel_scores.tally(prediction, sample, classes)
    return [(volume_of(sample.row.name), np.stack([np.diag(matrix), matrix.sum(0), matrix.sum(1)]))]


def scores(slices: list[tuple[str, np.ndarray]], classes: Sequence[str]) -> dict[str, Any]:
    """Dice by volume and class, averaged over the volumes and then over the classes but the first.

    A volume in which neither side shows a class says nothing about it.
    """
    volumes: dict[str, Any] = {}
    for name, counts in slices:
        volumes[name] = volumes.get(name, 0) + counts
    right, predicted, true = np.stack(list(volumes.values()), 1)
    is_shown, dice = predicted + true > 0, 200 * right / np.maximum(predicted + true, 1)
    by_class, is_scored = dice.sum(0) / np.maximum(is_shown.sum(0), 1), is_shown.any(0)[1:]
    return {
        "dice": float(by_class[1:].sum() / max(1, is_scored.sum())),
        "volumes": len(volumes),
        "classes": [
            {"class": name, "dice": float(own), "voxels": int(count)}
            for name, own, count in zip(classes, by_class, true.sum(0), strict=True)
        ],
    }
