"""RoIAlign over a pyramid, as one weighted lookup of rows.

It computes what torchvision's does with aligned corners. That one takes a level and a channel at a time, and on a CPU
its gradient runs on one thread.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

CELLS = 7
SAMPLES = 2  # along each side of a cell
FINEST_SIDE = 56  # a box of up to twice this size is pooled from the first level


def roi_align(maps: Sequence[Tensor], strides: Sequence[int], boxes: Tensor, images: Tensor) -> Tensor:
    """Maps of (B, C, h, w), and (N, 4) boxes in the `images` (N,), to (N, 49 C) with the channels last."""
    table = torch.cat([own.movedim(1, -1).flatten(0, 2) for own in maps]).float()
    shapes = torch.tensor([[*own.shape[2:], stride] for own, stride in zip(maps, strides, strict=True)])
    cells = shapes[:, 0] * shapes[:, 1] * len(maps[0])
    facts = torch.column_stack([shapes, cells.cumsum(0) - cells]).to(boxes.device)
    sides = (boxes[:, 2:] - boxes[:, :2]).prod(1).clamp(min=1).sqrt()
    height, width, stride, start = facts[(sides / FINEST_SIDE).log2().floor().clamp(0, len(maps) - 1).long()].T
    scaled = boxes / stride[:, None] - 0.5
    rows, down = _neighbours(scaled[:, 1], scaled[:, 3], height)
    columns, across = _neighbours(scaled[:, 0], scaled[:, 2], width)
    rows = (start + images * height * width)[:, None, None] + rows * width[:, None, None]
    index = rows[:, :, None, :, None] + columns[:, None, :, None, :]
    weights = down[:, :, None, :, None] * across[:, None, :, None, :]
    each = (2 * SAMPLES) ** 2
    pooled = F.embedding_bag(index.view(-1, each), table, mode="sum", per_sample_weights=weights.view(-1, each))
    return pooled.view(len(boxes), CELLS**2 * table.shape[1])


def _neighbours(start: Tensor, stop: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis, (N, 7, 4) the places that each cell reads, and their weights."""
    shares = (torch.arange(CELLS * SAMPLES, device=start.device) + 0.5) / (CELLS * SAMPLES)
    last = (length - 1)[:, None]
    points = torch.minimum((start[:, None] + shares * (stop - start)[:, None]).clamp(min=0), last)
    lower = points.long()
    places = torch.stack([lower, torch.minimum(lower + 1, last)], 2)
    weights = torch.stack([1 - (points - lower), points - lower], 2) / SAMPLES
    return places.view(-1, CELLS, 2 * SAMPLES), weights.view(-1, CELLS, 2 * SAMPLES)
