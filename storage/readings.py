"""Stored labels as people read them: past a threshold, or drawn on their image."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from .images import decode_plane
from .index import Sample
from .pictures import Label, drawn, panels, pixels_of, side_by_side
from .statistics import bin_of
from .targets import IGNORE, IGNORED, Box, decode_boxes
from .tasks import Kind

Thresholds = int | tuple[int, ...]  # in percent: one for all classes, or one for each
LEAST_SIDE = 160  # of an image that a class's name is written on


def mask_of(sample: Sample, least: Thresholds, part: str = "mask") -> np.ndarray:
    """Class ids, with 255 where the confidence in percent is below `least`."""
    mask = decode_plane(sample.parts[part])
    if not least:
        return np.asarray(mask)
    confidence = decode_plane(sample.parts["confidence"]).resize(mask.size, Image.Resampling.BILINEAR)
    ids, limits = np.asarray(mask), np.array(least, np.uint8)
    return np.where(np.asarray(confidence) >= (limits[ids] if limits.ndim else limits), ids, np.uint8(IGNORE))


def _reaches(confidence: float, class_id: int, least: Thresholds) -> bool:
    return bin_of(confidence) >= (least if isinstance(least, int) else least[class_id])


class Reading(NamedTuple):
    """How stored labels are to be read."""

    kind: Kind
    classes: list[str]
    least: Thresholds = 0

    def boxes(self, sample: Sample, part: str = "boxes") -> list[Box]:
        boxes = decode_boxes(sample.parts[part])
        if not self.least:
            return boxes
        return [box for box in boxes if box.score is None or _reaches(box.score, box.class_id, self.least)]

    def class_id(self, sample: Sample, part: str = "cls") -> int:
        number = int(sample.parts[part])
        return number if _reaches(float(sample.parts.get("confidence", 1)), number, self.least) else IGNORED

    def label(self, sample: Sample, part: str) -> Label:
        if self.kind.has_masks:
            return mask_of(sample, self.least, part)
        return self.boxes(sample, part) if self.kind.has_boxes else self.class_id(sample, part)

    def picture(self, sample: Sample, parts: list[str | None], side: int | None = None) -> Image.Image:
        """The image once for each of these parts, with that label on it. A pair's earlier date comes first."""
        *earlier, image = panels(pixels_of(sample.parts))
        scale = side / max(image.size) if side else 1 if self.kind.has_masks else max(1, LEAST_SIDE / max(image.size))
        size = [max(1, round(length * scale)) for length in image.size]
        *earlier, image = (panel.resize(size, Image.Resampling.BICUBIC, reducing_gap=2) for panel in (*earlier, image))
        style = (self.classes, self.kind.has_background(self.classes), scale)
        return side_by_side(earlier + [drawn(image, self.label(sample, p), *style) if p else image for p in parts])
