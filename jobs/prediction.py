"""A trained model in this process, for Python programs."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from ..pipeline.config import Config
from ..pipeline.hardware import Worker
from ..pipeline.model_files import ModelFile
from ..pipeline.segmentation.predict import CONFIDENCE_STEPS
from ..pipeline.workers import load_predictor
from ..storage.errors import BadImageError, UserError
from ..storage.exports import overlay
from ..storage.images import decode_image, to_rgb
from ..storage.location import Location, Where
from ..storage.sources.archives import File
from .settings import Settings, read_settings


class Segmentation(NamedTuple):
    image: Image.Image  # upright RGB, as the network saw it
    mask: np.ndarray  # uint8 (H, W) class ids
    confidence: np.ndarray  # float32 (H, W), the probability of that class

    def overlay(self) -> Image.Image:
        return overlay(self.image, self.mask)


class Model:
    def __init__(self, file: ModelFile, config: Config) -> None:
        self.classes = file.card.classes
        self._predictor = load_predictor(file, config, Worker.alone(config.device))

    def predict(self, image: Where | Image.Image | np.ndarray) -> Segmentation:
        """`image` is a path or URL, a PIL image, or a uint8 array of (H, W), (H, W, 3) RGB or (H, W, 4) RGBA."""
        rgb = _as_rgb(image)
        (prediction,) = self._predictor([np.asarray(rgb)])
        return Segmentation(rgb, prediction.mask, prediction.confidence / np.float32(CONFIDENCE_STEPS))


def load(model: Where, *, settings: Settings | None = None) -> Model:
    """Load a run or a weights file, on the GPU if there is one. The settings are those of `eval`."""
    return Model(ModelFile.open(model), Config.parse(read_settings(settings), "eval"))


def _as_rgb(image: Where | Image.Image | np.ndarray) -> Image.Image:
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)) or not image.size:
            raise UserError(f"Cannot predict on a {image.dtype} array of shape {image.shape}. Give uint8 (H, W, 3).")
        image = Image.fromarray(image)
    if isinstance(image, Image.Image):
        return to_rgb(image)
    location = Location.of(image)
    try:
        return decode_image(File(location.url, *location.stat()[1:]).read())
    except BadImageError as error:
        raise UserError(f"Cannot read {location}: {error}.") from error
