"""What the predictors of all tasks share: passes that fit the device, and each image's embedding and thumbnail."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.weights import ModelCard
from ..storage.errors import UserError
from .config import Config
from .hardware import CPU_BATCH_PIXELS, GPU_MICRO_BATCH, Precision, Worker
from .views import channels_first

CPU_BATCH = 64
THUMBNAIL = 12


class Predictor:
    def __init__(self, network: Any, card: ModelCard, config: Config, worker: Worker) -> None:
        self._network, self._card, self._worker = network, card, worker
        self._precision: Precision = worker.precision(config.precision)
        self._most = config.micro_batch or (GPU_MICRO_BATCH if worker.is_gpu else CPU_BATCH)

    def prepare(self, image: np.ndarray) -> np.ndarray:
        """Work on one image that a decoding thread can do."""
        return image

    def restore(self, prediction: Any, width: int, height: int) -> Any:
        """The prediction for the image at its own size, where `prepare` changed that."""
        return prediction

    def batch_size(self, height: int, width: int) -> int:
        """How many images of this size it likes to get at once. A CPU gains only where they are small."""
        return self._most if self._worker.is_gpu else max(1, min(self._most, CPU_BATCH_PIXELS // (height * width)))

    def __call__(self, images: Sequence[np.ndarray]) -> Iterator[Any]:
        """Start on prepared (H, W, C) images of one size. Only taking a prediction waits for the device.

        Where memory runs out, passes are halved for good.
        """
        while True:
            try:
                with torch.inference_mode():
                    passes = (images[start : start + self._most] for start in range(0, len(images), self._most))
                    waits = [self._predict(channels_first(self._worker.upload(some))) for some in passes]
                return (prediction for wait in waits for prediction in wait())
            except torch.OutOfMemoryError:
                if self._most == 1:
                    raise UserError(
                        f"One image of {images[0].shape[1]}x{images[0].shape[0]} does not fit the device's memory. "
                        "Free the device, or use --set inference=window and smaller scales."
                    ) from None
                self._most //= 2

    def _predict(self, images: Tensor) -> Callable[[], Iterable[Any]]:
        raise NotImplementedError

    def _download(
        self, kind: Callable[..., Any], outputs: Sequence[Tensor], embeddings: Tensor, images: Tensor
    ) -> Callable[[], Iterable[Any]]:
        """For each image a `kind` of its rows of the outputs, its embedding and its thumbnail, both of unit length."""
        wait = self._worker.download([*outputs, *(F.normalize(x).half() for x in (embeddings, _thumbnails(images)))])
        return lambda: map(kind, *wait())


def _thumbnails(images: Tensor) -> Tensor:
    """An embedding says what an image shows, which two cats share. This tells a copy from them."""
    down, across = (max(1, side // (16 * THUMBNAIL)) for side in images.shape[2:])
    grey = F.adaptive_avg_pool2d(images[..., ::down, ::across].float(), THUMBNAIL).mean(1).flatten(1)
    return grey - grey.mean(1, keepdim=True)
