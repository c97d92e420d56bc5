"""The weak view, made on loader threads, and the strong views, made on the device."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from ...models.catalog import PATCH
from ...models.dpt import resize
from ...storage.images import decode_plane, open_pixels
from ...storage.index import Sample
from ...storage.masks import IGNORE

Box = tuple[slice, slice]  # rows, columns
_MARGIN = 4  # the pixels around a box that its resize may read


def weak_view(sample: Sample, crop: int, rng: np.random.Generator, rescale: float = 2) -> dict[str, np.ndarray]:
    """Rescale by 1 / `rescale` to `rescale`, pad, crop and flip. Only the pixels that the crop keeps are resized.

    `image` is uint8 (S, S, 3). `mask` is (S, S) with 255 on padding; for an unlabelled sample it is 0 elsewhere.
    A stored `confidence` is cropped with it.
    """
    size, top_rows = open_pixels(sample.parts["image"])
    new_long_side = int(rng.integers(max(1, int(max(size) / rescale)), int(rescale * max(size)) + 1))
    width, height = (max(1, int(side * new_long_side / max(size) + 0.5)) for side in size)
    left, top = (int(rng.integers(max(0, side - crop) + 1)) for side in (width, height))
    kept = (min(crop, width), min(crop, height))
    box = (
        left * size[0] / width,
        top * size[1] / height,
        (left + kept[0]) * size[0] / width,
        (top + kept[1]) * size[1] / height,
    )
    planes = {"mask": np.zeros(kept[::-1], np.uint8)}
    for part in sample.parts.keys() & {"mask", "confidence"}:
        plane = decode_plane(sample.parts[part])  # a confidence map may be smaller than its image
        sides = zip(box, 2 * plane.size, 2 * size, strict=True)
        own_box: Any = tuple(min(own, edge * (own / full)) for edge, own, full in sides)
        planes[part] = np.asarray(plane.resize(kept, Image.Resampling.NEAREST, own_box))
    pixels, flip = top_rows(int(box[3]) + _MARGIN + 1), rng.random() < 0.5
    padded = {part: _padded(plane, crop, IGNORE, flip) for part, plane in planes.items()}
    return {"image": _padded(_resized(pixels, box, kept), crop, 0, flip)} | padded


def _resized(pixels: np.ndarray, box: tuple[float, float, float, float], size: tuple[int, int]) -> np.ndarray:
    """Pillow's bilinear resize of a box. Enlarging needs no antialiasing, and there OpenCV gives the same sooner."""
    across, down = (box[2] - box[0]) / size[0], (box[3] - box[1]) / size[1]
    if max(across, down) <= 1 and max(pixels.shape) < 1 << 15:
        to_source = np.array([[across, 0, box[0] + (across - 1) / 2], [0, down, box[1] + (down - 1) / 2]])
        return cv2.warpAffine(
            pixels, to_source, size, None, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
        )
    left, top = (max(0, int(side) - _MARGIN) for side in box[:2])  # Pillow copies what it is given
    near = Image.fromarray(pixels[top : int(box[3]) + _MARGIN + 1, left : int(box[2]) + _MARGIN + 1])
    return np.asarray(
        near.resize(size, Image.Resampling.BILINEAR, (box[0] - left, box[1] - top, box[2] - left, box[3] - top))
    )


def _padded(pixels: np.ndarray, crop: int, fill: int, flip: bool) -> np.ndarray:
    below, right = (crop - side for side in pixels.shape[:2])
    if below or right:
        pixels = cv2.copyMakeBorder(pixels, 0, below, 0, right, cv2.BORDER_CONSTANT, value=(fill,) * 3)
    return cv2.flip(pixels, 1) if flip else pixels


def channels_first(images: Tensor) -> Tensor:
    return images.movedim(-1, -3)


def rescaled(images: Tensor, scale: float) -> Tensor:
    """(B, 3, H, W) as floats, at the nearest size that holds whole patches."""
    return resize(images.float(), [PATCH * max(1, int(side * scale / PATCH + 0.5)) for side in images.shape[-2:]])


def recolour(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Colour jitter, greyscale and blur of one (3, S, S) image with values from 0 to 255."""
    image = image.contiguous() / 255
    if rng.random() < 0.8:
        adjustments = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
        amounts = [*rng.uniform(0.5, 1.5, 3).tolist(), rng.uniform(-0.25, 0.25)]
        for number in rng.permutation(4):
            image = adjustments[number](image, amounts[number])
    if rng.random() < 0.2:
        image = TF.rgb_to_grayscale(image, 3)
    if rng.random() < 0.5:
        sigma = rng.uniform(0.1, 2.0)
        taps = 2 * math.ceil(3 * sigma) + 1
        image = TF.gaussian_blur(TF.gaussian_blur(image, [taps, 1], [sigma]), [1, taps], [sigma])
    return image * 255


def draw_box(side: int, rng: np.random.Generator) -> Box | None:
    """The box of CutMix or Cutout, half of the time."""
    if rng.random() >= 0.5:
        return None
    area = rng.uniform(0.02, 0.4) * side * side
    while True:
        ratio = rng.uniform(0.3, 1 / 0.3)
        width, height = int(math.sqrt(area / ratio)), int(math.sqrt(area * ratio))
        left, top = rng.integers(side, size=2).tolist()
        if left + width <= side and top + height <= side:
            return slice(top, top + height), slice(left, left + width)


def cutmix(maps: Tensor, boxes: Sequence[Box | None], group: int) -> Tensor:
    """Each of (B, …, S, S) takes its box from the next one of its group, as that was before mixing."""
    mixed = maps.clone()
    for slot, box in enumerate(boxes):
        if box:
            partner = slot - slot % group + (slot + 1) % group
            mixed[slot, ..., box[0], box[1]] = maps[partner, ..., box[0], box[1]]
    return mixed


def strong_view(images: Tensor, rngs: Sequence[np.random.Generator], group: int) -> tuple[Tensor, list[Box | None]]:
    """One strong view of the weak (B, 3, S, S), and the boxes with which its targets must be mixed."""
    recoloured = torch.stack([recolour(image, rng) for image, rng in zip(images, rngs, strict=True)])
    boxes = [draw_box(images.shape[-1], rng) for rng in rngs]
    return cutmix(recoloured, boxes, group), boxes


def cutout_view(images: Tensor, targets: Tensor, rngs: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor]:
    """The weak (B, 3, S, S) recoloured, with a box of noise in which the targets are ignored."""
    images = torch.stack([recolour(image, rng) for image, rng in zip(images, rngs, strict=True)])
    targets = targets.clone()
    for image, target, rng in zip(images, targets, rngs, strict=True):
        if box := draw_box(images.shape[-1], rng):
            noise = torch.Generator(images.device).manual_seed(int(rng.integers(1 << 62)))
            image[:, box[0], box[1]].uniform_(0, 255, generator=noise)
            target[box].fill_(IGNORE)
    return images, targets
