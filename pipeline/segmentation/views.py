"""The weak view, made on loader threads, and the strong views, made on the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from ...storage.images import decode_image, decode_plane
from ...storage.index import Sample
from ...storage.masks import IGNORE

Box = tuple[slice, slice]  # rows, columns


def weak_view(sample: Sample, crop: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Rescale by 0.5 to 2, pad, crop and flip. Only the pixels that the crop keeps are resized.

    `image` is uint8 (S, S, 3). `mask` is (S, S) with 255 on padding; for an unlabelled sample it is 0 elsewhere.
    """
    image = decode_image(sample.parts["image"])
    long_side = max(image.size)
    new_long_side = int(rng.integers(max(1, long_side // 2), 2 * long_side + 1))
    width, height = (max(1, int(side * new_long_side / long_side + 0.5)) for side in image.size)
    left, top = (int(rng.integers(max(0, side - crop) + 1)) for side in (width, height))
    kept = (min(crop, width), min(crop, height))
    box = (
        left * image.width / width,
        top * image.height / height,
        (left + kept[0]) * image.width / width,
        (top + kept[1]) * image.height / height,
    )
    image = image.resize(kept, Image.Resampling.BILINEAR, box)
    if "mask" in sample.parts:
        mask = decode_plane(sample.parts["mask"]).resize(kept, Image.Resampling.NEAREST, box)
    else:
        mask = Image.new("L", kept, 0)
    flip = rng.random() < 0.5
    return {"image": _padded(image, crop, 0, flip), "mask": _padded(mask, crop, IGNORE, flip)}


def _padded(image: Image.Image, crop: int, fill: int, flip: bool) -> np.ndarray:
    pixels = np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image)
    if image.size == (crop, crop):
        return pixels
    canvas = np.full((crop, crop, *pixels.shape[2:]), fill, np.uint8)
    left = crop - image.width if flip else 0
    canvas[: image.height, left : left + image.width] = pixels
    return canvas


def channels_first(images: Tensor) -> Tensor:
    return images.movedim(-1, -3)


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
    """CutMix's box, half of the time."""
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
