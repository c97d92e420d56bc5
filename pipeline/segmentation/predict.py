"""From an image to its mask, confidence and entropy: whole, or by sliding window."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.dpt import resize
from ...models.network import rescaled
from ...models.weights import ModelCard
from ..config import Config
from ..hardware import CPU_BATCH_PIXELS, Worker
from ..predictor import Predictor
from .bands import full_logits, softmax
from .pseudo_labels import entropy_of

CONFIDENCE_STEPS = 10_000


class Piece(NamedTuple):
    """A part of the image."""

    rows: slice
    columns: slice
    shares: Tensor  # (N, K, h, w) the probabilities there
    logits: Tensor | None = None  # where they are one softmax


class Prediction(NamedTuple):
    """The maps are (H, W), at the image's own size."""

    mask: np.ndarray  # uint8 class ids
    confidence: np.ndarray  # int16, ⌊10,000 · the top probability⌋, at most 9,999
    entropy: np.ndarray  # float16, in nats
    embedding: np.ndarray  # float16 (D,), of unit length
    thumbnail: np.ndarray  # float16 (144,), the grey picture less its mean, of unit length


def most_whole_pixels(inference: str, crop: int) -> int:
    """The largest image that is predicted in one piece. Four crops take no more memory than a training step."""
    return {"whole": 1 << 62, "resize": 1 << 62, "window": 0}.get(inference, max(4 * crop**2, 1 << 19))


def window_starts(length: int, side: int) -> list[int]:
    """A stride of two thirds of a window, with the last window flush with the border."""
    return [*range(0, length - side, 2 * side // 3), max(0, length - side)]


class MaskPredictor(Predictor):
    def __init__(self, network: Any, card: ModelCard, config: Config, worker: Worker) -> None:
        super().__init__(network, card, config, worker)
        self._side, self._inference = card.crop, config.inference or card.inference
        self._most_whole = most_whole_pixels(self._inference, card.crop)
        self._views = [(scale, flip) for scale in config.scales for flip in (False, True)[: 1 + config.flip]]

    def batch_size(self, height: int, width: int) -> int:
        if self._inference == "resize":
            height = width = self._side
        return 1 if height * width > self._most_whole else super().batch_size(height, width)

    def _predict(self, images: Tensor) -> Callable[[], Iterable[Any]]:
        height, width = images.shape[2:]
        outputs = [
            torch.empty(len(images), height, width, dtype=kind, device=images.device)
            for kind in (torch.uint8, torch.int16, torch.float16)
        ]
        embeddings: list[Tensor] = []
        if height * width > self._most_whole:
            pieces = self._windows(images, embeddings)
        else:
            seen = resize(images.float(), (self._side, self._side)) if self._inference == "resize" else images
            pieces = _bands(self._logits(seen, embeddings), height, width)
        for piece in pieces:
            for output, values in zip(outputs, _summarise(piece), strict=True):
                output[:, piece.rows, piece.columns] = values
        embedding = torch.cat(embeddings).unflatten(0, (-1, len(images))).mean(0)
        return self._download(Prediction, outputs, embedding, images)

    def _logits(self, images: Tensor, embeddings: list[Tensor]) -> list[Tensor]:
        """(N, K, h, w) under each scale and flip. Each pass's embeddings are added to the list."""
        by_view = []
        for scale, flip in self._views:
            view = rescaled(images, scale, self._card.architecture.patch)
            with self._worker.autocast(self._precision):
                logits, embedding = self._network.predict(view.flip(-1) if flip else view)
            by_view.append(logits.flip(-1) if flip else logits)
            embeddings.append(embedding)
        return by_view

    def _windows(self, images: Tensor, embeddings: list[Tensor]) -> Iterator[Piece]:
        """The mean of the windows' probabilities, cell by cell. Only the overlaps still awaited stay in memory."""
        side, (count, _, height, width) = self._side, images.shape
        tops, lefts = window_starts(height, side), window_starts(width, side)
        at_once = self._most if self._worker.is_gpu else max(1, min(self._most, CPU_BATCH_PIXELS // side**2))
        from_above: dict[int, Tensor] = {}
        for top, bottom in pairwise([*tops, height]):
            windows = torch.cat([images[..., top : top + side, left : left + side] for left in lefts])
            passes = (self._logits(chunk, embeddings) for chunk in windows.split(count * at_once))
            by_window = (
                views for logits in passes for views in zip(*(view.split(count) for view in logits), strict=True)
            )
            from_left = None
            for (left, right), views in zip(pairwise([*lefts, width]), by_window, strict=True):
                total = torch.empty(count, *windows.shape[-2:], views[0].shape[1], device=images.device).movedim(-1, 1)
                for band in _bands(views, *windows.shape[-2:]):
                    total[:, :, band.rows] = band.shares
                for carried in (from_left, from_above.get(left)):
                    if carried is not None:
                        total[..., : carried.shape[2], : carried.shape[3]] += carried
                from_left = total[..., right - left :].clone()
                from_above[left] = total[..., bottom - top :, : right - left].clone()
                cell = total[..., : bottom - top, : right - left]
                yield Piece(slice(top, bottom), slice(left, right), cell.div_(cell.sum(1, keepdim=True)))


def _bands(views: Sequence[Tensor], height: int, width: int) -> Iterator[Piece]:
    """The views' mean probabilities at full size."""
    first, *others = (full_logits(own, (height, width)) for own in views)
    for rows, logits in first:
        shares = softmax(logits)
        for other in others:
            shares += softmax(next(other)[1])
        if others:
            yield Piece(rows, slice(None), shares.div_(len(views)))
        else:
            yield Piece(rows, slice(None), shares, logits.movedim(-1, 1))


def _summarise(piece: Piece) -> tuple[Tensor, Tensor, Tensor]:
    """Class, confidence and entropy. Logits spare the entropy a logarithm for each class."""
    shares, logits = piece.shares, piece.logits
    if shares.is_cpu and shares.stride(1) == 1:  # where NumPy's is vectorised, and torch's is not
        mask = torch.from_numpy(shares.numpy().argmax(1))[:, None]
    else:
        mask = shares.max(1, keepdim=True).indices
    top = shares.gather(1, mask)[:, 0]
    if logits is None:
        entropy = entropy_of(shares)
    else:
        entropy = (logits.gather(1, mask)[:, 0] - top.log() - shares.mul_(logits).sum(1)).relu_()
    return mask[:, 0], (top * CONFIDENCE_STEPS).clamp_(max=CONFIDENCE_STEPS - 1), entropy
