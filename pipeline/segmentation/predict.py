"""From an image to its mask, confidence and entropy: whole, or by sliding window."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...models.catalog import PATCH
from ...models.dpt import resize
from ...models.weights import ModelCard
from ...storage.errors import UserError
from ..config import Config
from ..hardware import CPU_BATCH_PIXELS, GPU_MICRO_BATCH, Precision, Worker
from .bands import probabilities
from .views import channels_first

CONFIDENCE_STEPS = 10_000
CPU_BATCH = 64

Piece = tuple[slice, slice, Tensor]  # rows, columns, and the (N, K, h, w) probabilities there


class Prediction(NamedTuple):
    """Each is (H, W), at the image's own size."""

    mask: np.ndarray  # uint8 class ids
    confidence: np.ndarray  # int16, ⌊10,000 · the top probability⌋, at most 9,999
    entropy: np.ndarray  # float16, in nats


def most_whole_pixels(inference: str, crop: int) -> int:
    """The largest image that is predicted in one piece. Four crops take no more memory than a training step."""
    return {"whole": 1 << 62, "window": 0}.get(inference, max(4 * crop**2, 1 << 19))


def window_starts(length: int, side: int) -> list[int]:
    """A stride of two thirds of a window, with the last window flush with the border."""
    return [*range(0, length - side, 2 * side // 3), max(0, length - side)]


class Predictor:
    def __init__(self, network: nn.Module, card: ModelCard, config: Config, worker: Worker) -> None:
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
        is_large = height * width > self._most_whole
        for rows, columns, piece in self._windows(pixels) if is_large else _bands(self._logits(pixels), height, width):
            for output, values in zip(outputs, _summarise(piece), strict=True):
                output[:, rows, columns] = values
        return self._worker.download(outputs)

    def _logits(self, images: Tensor) -> list[Tensor]:
        """(N, K, h, w) under each scale and flip."""
        by_view = []
        for scale, flip in self._views:
            size = [PATCH * max(1, int(side * scale / PATCH + 0.5)) for side in images.shape[-2:]]
            view = resize(images.float(), size)
            with self._worker.autocast(self._precision):
                by_view.append(self._network(view.flip(-1)).flip(-1) if flip else self._network(view))
        return by_view

    def _windows(self, images: Tensor) -> Iterator[Piece]:
        """The mean of the windows' probabilities, cell by cell. Only the overlaps still awaited stay in memory."""
        side, (count, _, height, width) = self._side, images.shape
        tops, lefts = window_starts(height, side), window_starts(width, side)
        at_once = self._most if self._worker.is_gpu else max(1, min(self._most, CPU_BATCH_PIXELS // side**2))
        from_above: dict[int, Tensor] = {}
        for top, bottom in pairwise([*tops, height]):
            windows = torch.cat([images[..., top : top + side, left : left + side] for left in lefts])
            passes = (self._logits(chunk) for chunk in windows.split(count * at_once))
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


def _summarise(piece: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(N, K, h, w) to class, confidence and entropy."""
    top, mask = piece.max(1)
    entropy = -piece.clamp(min=1e-30).log_().mul_(piece).sum(1)
    return mask, (top * CONFIDENCE_STEPS).clamp_(max=CONFIDENCE_STEPS - 1), entropy
