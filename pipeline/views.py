"""What the views of all tasks share: rescaling and cropping only the pixels that are kept."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from torch import Tensor

_MARGIN = 4  # the pixels around a box that its resize may read


class Window(NamedTuple):
    """The part of an image that a crop shows."""

    box: tuple[float, float, float, float]  # in the image's own pixels
    size: tuple[int, int]  # its width and height in the crop, which is padded beyond them

    @staticmethod
    def draw(own: tuple[int, int], long_side: int, crop: int, rng: np.random.Generator) -> "Window":
        """Anywhere in the image, once that has been resized to `long_side`."""
        width, height = (max(1, int(side * long_side / max(own) + 0.5)) for side in own)
        left, top = (int(rng.integers(max(0, side - crop) + 1)) for side in (width, height))
        kept = (min(crop, width), min(crop, height))
        right, bottom = left + kept[0], top + kept[1]
        return Window(
            (left * own[0] / width, top * own[1] / height, right * own[0] / width, bottom * own[1] / height), kept
        )

    @property
    def rows(self) -> int:
        """How many of the image's first rows it needs."""
        return int(self.box[3]) + _MARGIN + 1

    def of(self, pixels: np.ndarray) -> np.ndarray:
        """Pillow's bilinear resize. Enlarging needs no antialiasing, and there OpenCV gives the same sooner."""
        box, size = self
        across, down = (box[2] - box[0]) / size[0], (box[3] - box[1]) / size[1]
        if max(across, down) <= 1 and max(pixels.shape) < 1 << 15:
            to_source = np.array([[across, 0, box[0] + (across - 1) / 2], [0, down, box[1] + (down - 1) / 2]])
            return cv2.warpAffine(
                pixels, to_source, size, None, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
            )
        left, top = (max(0, int(side) - _MARGIN) for side in box[:2])  # Pillow copies what it is given
        near = Image.fromarray(pixels[top : self.rows, left : int(box[2]) + _MARGIN + 1])
        return np.asarray(
            near.resize(size, Image.Resampling.BILINEAR, (box[0] - left, box[1] - top, box[2] - left, box[3] - top))
        )


def resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A whole RGB image, to this width and height."""
    return Window((0, 0, pixels.shape[1], pixels.shape[0]), size).of(pixels)


def padded(pixels: np.ndarray, crop: int, fill: int, flip: bool) -> np.ndarray:
    below, right = (crop - side for side in pixels.shape[:2])
    if below or right:
        pixels = cv2.copyMakeBorder(pixels, 0, below, 0, right, cv2.BORDER_CONSTANT, value=(fill,) * 3)
    return cv2.flip(pixels, 1) if flip else pixels


def channels_first(images: Tensor) -> Tensor:
    return images.movedim(-1, -3)
