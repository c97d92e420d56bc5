"""An image's boxes, from any format, to its target."""

import math
from typing import NamedTuple

from ..errors import UserError
from ..images import Header
from ..masks import MaskRule, require_size
from ..targets import Box, Target, box_counts, encode_boxes
from .archives import File

Corners = tuple[float, float, float, float]


class Boxes(NamedTuple):
    file: File
    size: tuple[int, int] | None  # the image's, as the annotation gives it
    boxes: list[tuple[str, Corners, bool]]  # the class's name, the corners, and whether it is to be ignored

    @property
    def identity(self) -> object:
        return self.file[:4]

    def target(self, rule: MaskRule, header: Header, image_name: str) -> Target:
        """Boxes are clipped to the image, and those with nothing left are dropped."""
        name, size = f"The annotation in {self.file}", (header.width, header.height)
        is_unturned = header.orientation > 4 and self.size == size[::-1] != size  # drawn on the stored pixels
        if self.size and not is_unturned:
            require_size(self.size, name, header, image_name)
        kept = []
        for label, corners, is_ignored in self.boxes:
            if not all(map(math.isfinite, corners)):
                raise UserError(f"{name} for {image_name} has a box that is not finite. Mend it.")
            corners = _upright(corners, header) if is_unturned else corners
            left, top, right, bottom = corners
            if not (0 <= left < right <= size[0] and 0 <= top < bottom <= size[1]):
                (left, right), (top, bottom) = (sorted(min(max(x, 0), size[n]) for x in corners[n::2]) for n in (0, 1))
            if not self.size and (left == size[0] or top == size[1]) and _has_area(corners):
                raise UserError(f"{name} has a box outside {image_name}. Export the labels at the size of the image.")
            if left < right and top < bottom:
                kept.append(Box(rule.id_of(label, str(self.file)), (left, top, right, bottom), ignore=is_ignored))
        return Target(encode_boxes(kept), box_counts(kept), was_turned=is_unturned, is_oriented=not kept)


def empty_boxes(annotations: list[Boxes]) -> list[str]:
    """A note, if there is reason for one."""
    count = sum(not _has_area(box) for own in annotations for _, box, _ in own.boxes)
    return [f"{count} boxes have no area and are left out."] if count else []


def _has_area(corners: Corners) -> bool:
    return corners[0] != corners[2] and corners[1] != corners[3]


def _upright(corners: Corners, header: Header) -> Corners:
    """EXIF's orientations 5 to 8 swap the axes, and then mirror none, one or both."""
    y0, x0, y1, x1 = corners
    if header.orientation in (6, 7):
        x0, x1 = header.width - x0, header.width - x1
    if header.orientation in (7, 8):
        y0, y1 = header.height - y0, header.height - y1
    return x0, y0, x1, y1
