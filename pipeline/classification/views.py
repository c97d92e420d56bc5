"""FixMatch's views: a flip and a shift, and on top of those two RandAugment operations and Cutout."""

from typing import Any

import cv2
import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from ...storage.images import decode_pixels
from ...storage.index import Sample
from .. import colours
from ..views import resized

MOST_SHIFT = 0.125
GREY = 127


def squared(pixels: np.ndarray, side: int) -> np.ndarray:
    """An encoder recognises an enlarged thumbnail far better for a sharp filter."""
    if max(pixels.shape[:2]) <= side:
        return cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LANCZOS4)
    return resized(pixels, (side, side))


def weak_view(
    sample: Sample, crop: int, rng: np.random.Generator, rescale: float = 1, mirror: bool = True
) -> dict[str, np.ndarray]:
    """The whole image as a square. An unlabelled one has the `label` 0."""
    margin = int(MOST_SHIFT * crop)
    image = squared(decode_pixels(sample.parts["image"]), crop)
    top, left = rng.integers(2 * margin + 1, size=2).tolist()
    image = cv2.copyMakeBorder(image, margin, margin, margin, margin, cv2.BORDER_REFLECT_101)
    return {
        "image": image[top : top + crop, left : left + crop][:, :: -1 if mirror and rng.random() < 0.5 else 1],
        "label": np.array(int(sample.parts.get("cls", 0))),
        "confidence": np.array(float(sample.parts.get("confidence", 1)), np.float32),
    }


def _warp(**limits: tuple[float, ...]) -> colours.Operation:
    """By up to these degrees, or shares of the side."""

    def warped(image: Tensor, rng: np.random.Generator) -> Tensor:
        amount = rng.uniform(-1, 1)
        own: Any = {"angle": (0,), "translate": (0, 0), "shear": (0, 0)} | limits
        translate, shear = [amount * x * image.shape[-1] for x in own["translate"]], [amount * x for x in own["shear"]]
        return TF.affine(image, amount * own["angle"][0], translate, 1, shear, InterpolationMode.BILINEAR)

    return warped


OPERATIONS = [
    *colours.FIXMATCH,
    _warp(angle=(30,)),
    *(_warp(shear=own) for own in ((17, 0), (0, 17))),
    *(_warp(translate=own) for own in ((0.3, 0), (0, 0.3))),
]


def strong_view(image: Tensor, rng: np.random.Generator) -> Tensor:
    image, side = colours.applied(OPERATIONS, 2, image, rng).clone(), image.shape[-1]
    half, centre = int(rng.uniform(0, 0.5) * side / 2), rng.integers(side, size=2).tolist()
    image[:, *(slice(max(0, middle - half), middle + half) for middle in centre)].fill_(GREY)
    return image
