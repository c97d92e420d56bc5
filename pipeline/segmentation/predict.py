"""From an image to its mask, confidence and entropy: whole, or by sliding window."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.weights import ModelCard
from ...storage.errors import UserError
from ..config import Config
from ..hardware import CPU_BATCH_PIXELS, GPU_MICRO_BATCH, Precision, Worker
from .bands import probabilities
from .views import channels_first, rescaled

CONFIDENCE_STEPS = 10_000
CPU_BATCH = 64
THUMBNAIL = 12

Piece = tuple[slice, slice, Tensor]  # rows, columns, and the (N, K, h, w) probabilities there


class Prediction(NamedTuple):
    """The maps are (H, W), at the image's own size."""

    mask: np.ndarray  # uint8 class ids
    confidence: np.ndarray  # int16, ⌊10,000 · the top probability⌋, at most 9,999
    entropy: np.ndarray  # float16, in nats
    embedding: np.ndarray  # float16 (D,), of unit length
    thumbnail: np.ndarray  # float16 (144,), the grey picture less its mean, of unit length


def most_whole_pixels(inference: str, crop: int) -> int:
    """The largest image that is predicted in one piece. Four crops take no more memory than a training step."""
    return {"whole": 1 << 62, "window": 0}.get(inference, max(4 * crop**2, 1 << 19))


def window_starts(length: int, side: int) -> list[int]:
    """A stride of two thirds of a window, with the last window flush with the border."""
    return [*range(0, length - side, 2 * side // 3), max(0, length - side)]


class Predictor:
    def __init__(self, network: Any, card: ModelCard, config: Config, worker: Worker) -> None:
        self._network, self._side, self._worker = network, card.crop, worker
        self._most_whole = most_whole_pixels(config.inference or card.inference, card.crop)
        self._precision: Precision = worker.precision(config.precision)
        self._views = [(scale, flip) for scale in config.scales for flip in (False, True)[: 1 + config.flip]]
        self._most = config.micro_batch or (GPU_MICRO_BATCH if worker.is_gpu else CPU_BATCH)

    def batch_size(self, height: int, width: int) -> int:
        """A CPU gains from a batch only where the images are small."""
        if height * width > self._most_whole:
            return 1
        return self._most if self._worker.is_gpu else max(1, min(self._most, CPU_BATCH_PIXELS // (height * width)))

    def __call__(self, images: Sequence[np.ndarray]) -> Iterator[Prediction]:
        """Start on uint8 (H, W, 3) images of one size. Only taking a prediction waits for the device.

        Where memory runs out, passes are halved for good.
        """
        while True:
            try:
                passes = (images[start : start + self._most] for start in range(0, len(images), self._most))
                downloads = [self._predict(some) for some in passes]
                return (prediction for wait in downloads for prediction in map(Prediction, *wait()))
            except torch.OutOfMemoryError:
                if self._most == 1:
                    raise UserError(
                        f"One image of {images[0].shape[1]}x{images[0].shape[0]} does not fit the device's memory. "
                        "Free the device, or use --set inference=window and smaller scales."
                    ) from None
                self._most //= 2

    @torch.inference_mode()
    def _predict(self, images: Sequence[np.ndarray]) -> Callable[[], list[np.ndarray]]:
        height, width = images[0].shape[:2]
        pixels = channels_first(self._worker.upload(images))
        outputs = [
            torch.empty(len(images), height, width, dtype=kind, device=pixels.device)
            for kind in (torch.uint8, torch.int16, torch.float16)
        ]
        embeddings: list[Tensor] = []
        if height * width > self._most_whole:
            pieces = self._windows(pixels, embeddings)
        else:
            pieces = _bands(self._logits(pixels, embeddings), height, width)
        for rows, columns, piece in pieces:
            for output, values in zip(outputs, _summarise(piece), strict=True):
                output[:, rows, columns] = values
        embedding = torch.cat(embeddings).unflatten(0, (-1, len(images))).mean(0)
        return self._worker.download([*outputs, *(F.normalize(x).half() for x in (embedding, _thumbnails(pixels)))])

    def _logits(self, images: Tensor, embeddings: list[Tensor]) -> list[Tensor]:
        """(N, K, h, w) under each scale and flip. Each pass's embeddings are added to the list."""
        by_view = []
        for scale, flip in self._views:
            view = rescaled(images, scale)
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
                for rows, _, band in _bands(views, *windows.shape[-2:]):
                    total[:, :, rows] = band
                for carried in (from_left, from_above.get(left)):
                    if carried is not None:
                        total[..., : carried.shape[2], : carried.shape[3]] += carried
                from_left = total[..., right - left :].clone()
                from_above[left] = total[..., bottom - top :, : right - left].clone()
                cell = total[..., : bottom - top, : right - left]
                yield slice(top, bottom), slice(left, right), cell.div_(cell.sum(1, keepdim=True))


def _bands(views: Sequence[Tensor], height: int, width: int) -> Iterator[Piece]:
    """The views' mean probabilities at full size."""
    for (rows, band), *others in zip(*(probabilities(logits, (height, width)) for logits in views), strict=True):
        yield rows, slice(None), torch.stack([band, *(other for _, other in others)]).mean(0) if others else band


def _thumbnails(images: Tensor) -> Tensor:
    """An embedding says what an image shows, which two cats share. This tells a copy from them."""
    down, across = (max(1, side // (16 * THUMBNAIL)) for side in images.shape[2:])
    grey = F.adaptive_avg_pool2d(images[..., ::down, ::across].float(), THUMBNAIL).mean(1).flatten(1)
    return grey - grey.mean(1, keepdim=True)


def _summarise(piece: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(N, K, h, w) to class, confidence and entropy."""
    top, mask = piece.max(1)
    entropy = -piece.clamp(min=1e-30).log_().mul_(piece).sum(1)
    return mask, (top * CONFIDENCE_STEPS).clamp_(max=CONFIDENCE_STEPS - 1), entropy
