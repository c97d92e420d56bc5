"""Logits at full size, a band of rows at a time. All at once they take 87 MB for one crop of 81 classes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...models.dpt import resize

BAND_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 29}  # on a CPU a band stays in the cache


class Band(NamedTuple):
    """Some rows of a bilinear resize with aligned corners."""

    rows: slice
    source: slice  # the rows of the logits that they depend on
    blend: Tensor | None  # (rows, source rows), or None where the band is the whole image
    size: tuple[int, int]

    def of(self, source_rows: Tensor) -> Tensor:
        """(N, K, source rows, w) to float32 (N, rows, W, K)."""
        logits = source_rows.to(torch.float32, memory_format=torch.channels_last)
        if self.blend is None:
            return resize(logits, self.size).movedim(1, -1)
        wide = resize(logits, (logits.shape[2], self.size[1])).movedim(1, -1)
        with torch.autocast(logits.device.type, enabled=False):
            return (self.blend @ wide.flatten(2)).unflatten(2, wide.shape[2:])


def bands(logits: Tensor, size: Sequence[int]) -> Iterator[Band]:
    (count, classes, source_height, _), (height, width) = logits.shape, size
    step = max(1, BAND_LOGITS[logits.device.type] // (count * classes * width))
    if step >= height:
        yield Band(slice(None), slice(None), None, (height, width))
        return
    centres = torch.linspace(0, source_height - 1, height, device=logits.device)[:, None]
    sources = torch.arange(source_height, device=logits.device)
    for top in range(0, height, step):
        rows, last = slice(top, top + step), min(top + step, height) - 1
        source = slice(top * (source_height - 1) // (height - 1), last * (source_height - 1) // (height - 1) + 2)
        yield Band(rows, source, (1 - (centres[rows] - sources[source]).abs()).relu_(), (height, width))


def softmax(logits: Tensor) -> Tensor:
    """(N, rows, W, K) to (N, K, rows, W). Along a last axis shorter than a CPU's vector, torch is 20 times slower."""
    if logits.shape[-1] < 16:
        return logits.movedim(-1, 1).contiguous().softmax(1)
    return logits.softmax(-1).movedim(-1, 1)


def full_logits(logits: Tensor, size: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Each band's rows, with its (N, rows, W, K) logits."""
    return ((band.rows, band.of(logits[:, :, band.source])) for band in bands(logits, size))


def probabilities(logits: Tensor, size: Sequence[int]) -> Iterator[tuple[slice, Tensor]]:
    """Each band's rows, with its (N, K, rows, W) softmax."""
    return ((rows, softmax(own)) for rows, own in full_logits(logits, size))
