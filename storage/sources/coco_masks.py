"""One image's COCO annotations, instance or panoptic, to a mask of classes."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from PIL import Image
from pycocotools import mask as rle

from ..errors import UserError, listed
from ..images import Header, opened
from ..masks import IGNORE, MaskRule, align, counted, packed_colours, require_size, translate, values_in
from ..targets import Target
from .archives import File


class Instances(NamedTuple):
    """Painted on the ground: crowds first, then from the largest to the smallest, so that small things stay visible."""

    file: File
    size: tuple[int, int]
    shapes: list[tuple[int, bool, bytes]]  # class, whether it is a crowd, and the segmentation as JSON
    ground: int  # where no shape lies: the background's class, or IGNORE

    @property
    def identity(self) -> object:
        return self.file[:4]

    def target(self, rule: MaskRule, header: Header, image_name: str) -> Target:
        name = f"The annotation in {self.file}"
        if sorted(self.size) != sorted((header.width, header.height)):
            require_size(self.size, name, header, image_name)
        canvas = np.full(self.size, self.ground, np.uint8).T  # column-major, as pycocotools decodes
        try:
            shapes = [(crowd, self._encoded(msgspec.json.decode(text)), value) for value, crowd, text in self.shapes]
            for _, shape, value in sorted(shapes, key=lambda shape: (not shape[0], -int(rle.area(shape[1])))):
                np.copyto(canvas, value, where=rle.decode(shape).view(bool))
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise UserError(f"{name} for {image_name} has a malformed segmentation ({error}). Mend it.") from error
        mask = align(Image.fromarray(canvas), name, header, image_name)
        return counted(rule.ids(np.asarray(mask), name))._replace(
            was_turned=mask.size != self.size, is_oriented=not self.shapes
        )

    def _encoded(self, outline: Any) -> Any:
        width, height = self.size
        if isinstance(outline, list):
            polygons = [polygon for polygon in outline if len(polygon) >= 6]  # fewer points enclose nothing
            if any(max(map(abs, polygon)) > 10 * max(self.size) for polygon in polygons):
                raise ValueError("a point lies far outside the image")
            return rle.merge(rle.frPyObjects(polygons or [[0] * 6], height, width))
        is_plain = isinstance(outline["counts"], list)
        if outline["size"] != [height, width] or (is_plain and sum(outline["counts"]) != width * height):
            raise ValueError("its RLE is not of the image's size")
        return rle.frPyObjects(outline, height, width) if is_plain else outline


class Panoptic(NamedTuple):
    file: File
    png: File
    segments: dict[int, int]  # segment id: class

    @property
    def identity(self) -> object:
        return self.file[:4], self.png[:4]

    def target(self, rule: MaskRule, header: Header, image_name: str) -> Target:
        with opened(self.png.read()) as stored:
            rgb = np.asarray(align(stored.convert("RGB"), str(self.png), header, image_name))
        segments = packed_colours(rgb[..., ::-1])  # a segment's id is R + 256 G + 65536 B
        present, table = values_in(segments), {0: IGNORE} | self.segments
        if stray := [segment for segment in present if segment not in table]:
            raise UserError(
                f"{self.png} holds the segment {listed(stray)}, which {self.file} lacks. Use a matching pair."
            )
        classes = translate(segments, present, [table[segment] for segment in present])
        return counted(rule.ids(classes, str(self.png)))
