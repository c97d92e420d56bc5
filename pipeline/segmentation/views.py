"""The weak view, made on loader threads, and the strong views, made on the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...storage.images import decode_plane, open_pixels
from ...storage.index import Sample
from ...storage.pictures import paired
from ...storage.targets import IGNORE
from ..colours import recolour
from ..views import Window, padded

Box = tuple[slice, slice]  # rows, columns


def weak_view(
    sample: Sample, crop: int, rng: np.random.Generator, rescale: float = 2, mirror: bool = True
) -> dict[str, np.ndarray]:
    """Rescale by 1 / `rescale` to `rescale`, pad, crop and flip. Only the pixels that the crop keeps are resized.

    `image` is uint8 (S, S, 3), or has 6 channels for a pair. `mask` is (S, S) with 255 on padding; for an unlabelled
    sample it is 0 elsewhere. A stored `confidence` is cropped with it.
    """
    dates = [open_pixels(sample.parts[part]) for part in ("image", "after") if part in sample.parts]
    size = dates[0][0]
    long_side = int(rng.integers(max(1, int(max(size) / rescale)), int(rescale * max(size)) + 1))
    window = Window.draw(size, long_side, crop, rng)
    planes = {"mask": np.zeros(window.size[::-1], np.uint8)}
    for part in sample.parts.keys() & {"mask", "confidence"}:
        plane = decode_plane(sample.parts[part])  # a confidence map may be smaller than its image
        sides = zip(window.box, 2 * plane.size, 2 * size, strict=True)
        own_box: Any = tuple(min(own, edge * (own / full)) for edge, own, full in sides)
        planes[part] = np.asarray(plane.resize(window.size, Image.Resampling.NEAREST, own_box))
    flip = mirror and rng.random() < 0.5
    images = [padded(window.of(top_rows(window.rows)), crop, 0, flip) for _, top_rows in dates]
    return {"image": paired(*images) if len(images) > 1 else images[0]} | {
        part: padded(plane, crop, IGNORE, flip) for part, plane in planes.items()
    }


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
