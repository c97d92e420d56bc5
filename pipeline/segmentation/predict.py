"""From an image to its mask, confidence and entropy: whole, or by sliding window."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...models.catalog import PATCH
from ...models.dpt import resize
from ...models.weights import ModelCard
from ..config import Config
from ..hardware import Worker
from .views import channels_first

WHOLE_CROPS = 4  # an image of up to this many crops' area needs no more memory than a training step
CONFIDENCE_STEPS = 10_000
BAND_LOGITS = 1 << 19  # a CPU reduces this many at a time, which stay in its cache


class Prediction(NamedTuple):
    """Each is (H, W), at the image's own size."""

    mask: np.ndarray  # uint8 class ids
    confidence: np.ndarray  # int16, ⌊10,000 · the top probability⌋, at most 9,999
    entropy: np.ndarray  # float16, in nats


def window_starts(length: int, side: int) -> list[int]:
    """A stride of two thirds of a window, with the last window flush with the border."""
    return [*range(0, length - side, 2 * side // 3), max(0, length - side)]


class Predictor:
    def __init__(self, network: nn.Module, card: ModelCard, config: Config, worker: Worker) -> None:
        self._network, self._card, self._worker = network, card, worker
        self._inference = config.inference or card.inference
        self._precision = worker.precision(config.precision)
        # A CPU gains nothing from batches of whole images, and without them no score depends on the batching.
        self.batch = worker.micro_batch(config.micro_batch) if worker.is_gpu else 1

    @torch.inference_mode()
    def __call__(self, images: Sequence[np.ndarray]) -> list[Prediction]:
        """Predict for uint8 (H, W, 3) images of one size."""
        height, width = images[0].shape[:2]
        pixels = channels_first(self._worker.upload(torch.from_numpy(np.stack(images))))
        is_large = height * width > WHOLE_CROPS * self._card.crop**2
        outputs = [
            torch.empty(len(images), height, width, dtype=kind, device=pixels.device)
            for kind in (torch.uint8, torch.int16, torch.float16)
        ]
        if self._inference == "window" or (self._inference == "auto" and is_large):
            pieces = ((n, *piece) for n, image in enumerate(pixels) for piece in self._windows(image))
        else:
            pieces = ((n, *piece) for n, logits in enumerate(self._logits(pixels)) for piece in self._bands(logits, height, width))
        for number, rows, columns, probabilities in pieces:
            for output, values in zip(outputs, _summarise(probabilities), strict=True):
                output[number, rows, columns] = values
        return list(map(Prediction, *(output.cpu().numpy() for output in outputs)))

    def _logits(self, images: Tensor) -> Tensor:
        size = [PATCH * max(1, int(side / PATCH + 0.5)) for side in images.shape[-2:]]
        with self._worker.autocast(self._precision), torch.compiler.set_stance("force_eager"):
            return self._network(resize(images.float(), size))

    def _bands(self, logits: Tensor, height: int, width: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Probabilities at full size, a band of rows at a time: all at once they take K · H · W · 4 bytes."""
        classes, source_rows, _ = logits.shape
        wide = resize(logits[None].float().contiguous(), (source_rows, width))[0]
        where = torch.linspace(0, source_rows - 1, height, device=logits.device)
        above, below, blend = where.floor().long(), where.ceil().long(), where.frac()[:, None]
        step = max(1, (BAND_LOGITS << 7 * self._worker.is_gpu) // (classes * width))
        for top in range(0, height, step):
            rows = slice(top, top + step)
            band = wide.index_select(1, above[rows]).lerp_(wide.index_select(1, below[rows]), blend[rows])
            yield rows, slice(None), band.softmax(0)

    def _windows(self, image: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """The mean of the windows' probabilities, cell by cell. Only the overlaps still awaited stay in memory."""
        side, (_, height, width) = self._card.crop, image.shape
        tops, lefts = window_starts(height, side), window_starts(width, side)
        from_above: dict[int, Tensor] = {}
        for top, bottom in pairwise([*tops, height]):
            windows = torch.stack([image[:, top : top + side, left : left + side] for left in lefts])
            outputs = (logits for chunk in windows.split(self.batch) for logits in self._logits(chunk))
            from_left = None
            for (left, right), logits in zip(pairwise([*lefts, width]), outputs, strict=True):
                total = resize(logits[None].float().contiguous(), windows.shape[-2:])[0].softmax(0)
                for carried in (from_left, from_above.get(left)):
                    if carried is not None:
                        total[:, : carried.shape[1], : carried.shape[2]] += carried
                from_left = total[:, :, right - left :]
                from_above[left] = total[:, bottom - top :, : right - left].clone()
                cell = total[:, : bottom - top, : right - left]
                yield slice(top, bottom), slice(left, right), cell / cell.sum(0)


def _summarise(probabilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(K, h, w) to class, confidence and entropy."""
    top, mask = probabilities.max(0)
    entropy = -probabilities.clamp(min=1e-30).log_().mul_(probabilities).sum(0)
    return mask, (top * CONFIDENCE_STEPS).clamp_(max=CONFIDENCE_STEPS - 1), entropy
