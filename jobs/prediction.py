"""A trained model in this process, for Python programs."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..pipeline.config import Config
from ..pipeline.hardware import Worker
from ..pipeline.model_files import ModelFile
from ..pipeline.networks import load_predictor
from ..pipeline.segmentation.predict import CONFIDENCE_STEPS
from ..storage.errors import BadImageError, UserError
from ..storage.images import decode_image, to_rgb
from ..storage.location import Location, Where
from ..storage.pictures import drawn, overlay, paired
from ..storage.sources.archives import File
from ..storage.targets import Box
from ..storage.tasks import KINDS
from ..storage.volumes import cut, read_volume, slice_pixels
from .settings import Settings, read_settings

Picture = Where | Image.Image | np.ndarray


class Segmentation(NamedTuple):
    image: Image.Image  # upright RGB, as the network saw it; of a pair, the later date
    mask: np.ndarray  # uint8 (H, W) class ids
    confidence: np.ndarray  # float32 (H, W), the probability of that class
    has_background: bool = False

    def overlay(self) -> Image.Image:
        return overlay(self.image, self.mask, self.has_background)


class SegmentedVolume(NamedTuple):
    """With the axes of the file's own array."""

    mask: np.ndarray
    confidence: np.ndarray


class Detection(NamedTuple):
    image: Image.Image
    boxes: list[Box]  # best first, down to a score of 0.05
    classes: list[str]

    def overlay(self, threshold: float = KINDS["detection"].threshold) -> Image.Image:
        return drawn(self.image, [box for box in self.boxes if (box.score or 0) >= threshold], self.classes)


class Classification(NamedTuple):
    class_id: int
    name: str
    confidence: float


class Model:
    def __init__(self, file: ModelFile, config: Config) -> None:
        self.classes, self.task, self._kind = file.card.classes, file.card.task, KINDS[file.card.task]
        self._predictor = load_predictor(file, config, Worker.alone(config.device))

    def predict(self, image: Picture, after: Picture | None = None) -> Any:
        """`image` is a path or URL, a PIL image, or a uint8 array of (H, W), (H, W, 3) RGB or (H, W, 4) RGBA.

        A change model also takes the later date, and a medical one takes a volume's file.
        """
        if (after is None) == ("after" in self._kind.inputs):
            raise UserError(f"This model is for {self.task}, and takes {'two images' if after is None else 'one'}.")
        try:
            if self._kind.has_volumes:
                return self._of_volume(image)
            *earlier, rgb = (_as_rgb(own) for own in (image, after) if own is not None)
            pixels = paired(np.asarray(earlier[0]), np.asarray(rgb)) if earlier else np.asarray(rgb)
        except BadImageError as error:
            name = "the image" if isinstance(image, Image.Image | np.ndarray) else image
            raise UserError(f"Cannot read {name}: {error}.") from error
        (own,) = self._predictor([self._predictor.prepare(pixels)])
        if self._kind.has_masks:
            return Segmentation(
                rgb, own.mask, own.confidence / np.float32(CONFIDENCE_STEPS), self._kind.has_background(self.classes)
            )
        if self._kind.has_boxes:
            return Detection(rgb, self._predictor.restore(own, *rgb.size).boxes, self.classes)
        return Classification(int(own.class_id), self.classes[own.class_id], float(own.confidence))

    def _of_volume(self, file: Picture) -> SegmentedVolume:
        if isinstance(file, Image.Image | np.ndarray):
            raise UserError("A medical model scales each slice by its whole volume. Give the volume's file.")
        volume = read_volume(_read(file), str(file), "image")
        slices = [slice_pixels({"image": values, "volume": place}) for values, place in cut(volume, str(file))]
        masks, steps = map(np.stack, zip(*(own[:2] for own in self._predictor(slices)), strict=True))
        return SegmentedVolume(*(x.T if volume.header else x for x in (masks, steps / np.float32(CONFIDENCE_STEPS))))


def load(model: Where, *, settings: Settings | None = None) -> Model:
    """Load a run or a weights file, on the GPU if there is one. The settings are those of `eval`."""
    return Model(ModelFile.open(model), Config.parse(read_settings(settings), "eval"))


def _as_rgb(image: Picture) -> Image.Image:
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)) or not image.size:
            raise UserError(f"Cannot predict on a {image.dtype} array of shape {image.shape}. Give uint8 (H, W, 3).")
        image = Image.fromarray(image)
    return to_rgb(image) if isinstance(image, Image.Image) else decode_image(_read(image))


def _read(where: Where) -> bytes:
    location = Location.of(where)
    return File(location.url, *location.stat()[1:]).read()
