"""The weak view of an image and its boxes, made on loader threads, and the strong view, made on the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...storage.images import open_pixels
from ...storage.index import Sample
from ...storage.targets import decode_boxes
from .. import colours
from ..views import Window, padded

LONGEST = 5 / 3  # the long side at most, over the short side's usual length: 1,333 to 800
LEAST_VISIBLE = 0.2  # of a box's area
ERASED = 125


def long_side(size: Sequence[int], crop: int, factor: float = 1) -> int:
    """Once the short side is the crop's, unless that makes it too long."""
    return max(1, round(factor * crop * min(LONGEST, max(size) / min(size))))


def weak_view(
    sample: Sample, crop: int, rng: np.random.Generator, rescale: float = 1.5, mirror: bool = True
) -> dict[str, np.ndarray]:
    """`boxes` is (N, 6): the corners in the crop, the class and the score, which is 1 for a true box."""
    size, top_rows = open_pixels(sample.parts["image"])
    window = Window.draw(size, long_side(size, crop, rescale ** rng.uniform(-1, 1)), crop, rng)
    flip, (left, top, right, bottom) = mirror and rng.random() < 0.5, window.box
    known = [box for box in decode_boxes(sample.parts.get("boxes", b"[]")) if not box.ignore]
    rows = np.array([[*box.box, box.class_id, box.score or 1] for box in known], np.float32).reshape(-1, 6)
    whole = (rows[:, :4].reshape(-1, 2, 2) - (left, top)) * window.size / (right - left, bottom - top)
    seen = whole.clip(0, window.size)
    is_visible = np.diff(seen, axis=1).prod((1, 2)) > LEAST_VISIBLE * np.diff(whole, axis=1).prod((1, 2))
    if flip:
        seen[..., 0] = crop - seen[:, ::-1, 0]
    rows[:, :4] = seen.reshape(-1, 4)
    return {"image": padded(window.of(top_rows(window.rows)), crop, 0, flip), "boxes": rows[is_visible]}


def moved(boxes: Tensor, matrix: np.ndarray, side: int | None) -> Tensor:
    """The bounding boxes of (N, 4) under a 3×3 map, clipped to the crop if its side is given."""
    (a, b, c), (d, e, f) = matrix[:2].tolist()
    xs, ys = boxes[:, 0::2].repeat(1, 2), boxes[:, 1::2].repeat_interleave(2, 1)
    corners = torch.stack([a * xs + b * ys + c, d * xs + e * ys + f], 2)
    bounds = torch.cat([corners.amin(1), corners.amax(1)], 1)
    return bounds if side is None else bounds.clamp(0, side)


def draw_map(side: int, rng: np.random.Generator, rescale: float, mirror: bool) -> np.ndarray:
    """A scale and a flip of its own, and one of a shift either way, a rotation and a shear, about the centre."""
    own, amount, kind = np.eye(3), rng.uniform(-1, 1), int(rng.integers(4))
    if kind < 2:
        own[kind, 2] = 0.1 * side * amount
    elif kind == 2:
        cos, sin = math.cos(amount * math.pi / 6), math.sin(amount * math.pi / 6)
        own[:2, :2] = [[cos, -sin], [sin, cos]]
    else:
        own[0, 1], own[1, 0] = np.tan(np.array([amount, rng.uniform(-1, 1)]) * math.pi / 6)
    scale, centre = rescale ** rng.uniform(-1, 1), np.array([[1, 0, side / 2], [0, 1, side / 2], [0, 0, 1]])
    flip = -1 if mirror and rng.random() < 0.5 else 1
    return centre @ own @ np.diag([flip * scale, scale, 1]) @ np.linalg.inv(centre)


def strong_view(
    images: Tensor, rngs: Sequence[np.random.Generator], rescale: float, mirror: bool
) -> tuple[Tensor, list[np.ndarray]]:
    """Of the weak (B, 3, S, S), with the map that each image's boxes must follow."""
    side, recoloured = images.shape[-1], recoloured_view(images, rngs).float()
    maps = [draw_map(side, rng, rescale, mirror) for rng in rngs]
    unit = np.array([[2 / side, 0, -1], [0, 2 / side, -1], [0, 0, 1]])
    back = np.stack([unit @ np.linalg.inv(unit @ own) for own in maps])[:, :2]
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(torch.from_numpy(back).float().to(images.device), list(images.shape), align_corners=False)
        strong = F.grid_sample(recoloured, grid, align_corners=False)
    for image, rng in zip(strong, rngs, strict=True):
        for length in (rng.uniform(0, 0.2, rng.integers(1, 5)) * side).astype(int).tolist():
            top, left = rng.integers(side - length + 1, size=2).tolist()
            image[:, top : top + length, left : left + length].fill_(ERASED)
    return strong, maps


def recoloured_view(images: Tensor, rngs: Sequence[np.random.Generator]) -> Tensor:
    return torch.stack([colours.applied(colours.PSECO, 1, *own) for own in zip(images, rngs, strict=True)])
