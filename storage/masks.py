"""Masks as users have them (grey, palette or RGB) to class ids, with 255 for pixels to ignore."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from .errors import UserError, listed
from .images import Header, encode_png, opened, orientation, turned
from .targets import IGNORE, Target, mask_counts

MAX_CLASSES = 255
REFUSE = 256  # what a stored value maps to where it must not occur
# The Pascal VOC palette, which viewers and other tools expect of an index PNG.
PALETTE = bytes(
    sum((value >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
    for value in range(256)
    for channel in range(3)
)


@dataclass(frozen=True)
class MaskRule:
    """How stored values become class ids. A value that is not mapped stands for itself."""

    classes: int = MAX_CLASSES
    values: dict[int, int] = field(default_factory=dict)
    colours: dict[int, int] = field(default_factory=dict)  # 0xRRGGBB: class id
    names: dict[str, int] = field(default_factory=dict)  # in one letter case, where labels name their class
    is_binary: bool = False  # 255 is class 1, and the greys around it are a soft edge

    def id_of(self, name: str, origin: str) -> int:
        if name.casefold() not in self.names:
            raise UserError(f"{origin} has the class '{name}', which --classes lacks. Add it there, or mend the label.")
        return self.names[name.casefold()]

    def read(self, data: bytes, name: str, header: Header, image_name: str) -> Target:
        """The mask in the file `name`, aligned with the upright image that `header` describes."""
        with opened(data) as stored:
            stored.load()
            mask = align(stored, name, header, image_name)
        if stored.format in ("JPEG", "MPO", "AVIF") or (stored.format == "WEBP" and b"VP8L" not in data):
            raise UserError(
                f"{name} is a {stored.format}, whose compression alters class ids. Export the masks as PNG."
            )
        values, by_colour = self._values(mask)
        require_whole_numbers(values, name)
        if mask.mode in ("RGBA", "LA") and len(values_in(values)) == 1 < len(
            values_in(np.asarray(mask.getchannel("A")))
        ):
            raise UserError(
                f"{name} has one colour and its shapes in the alpha channel. Save that channel as the mask."
            )
        ids = self._colour_ids(values, name) if by_colour else self.ids(values, name)
        as_stored = mask is stored and stored.format == "PNG" and stored.mode in "LP" and np.array_equal(ids, values)
        target, has_tag = counted(ids, data if as_stored else None), orientation(stored) > 1
        return target._replace(was_turned=mask.size != stored.size and not has_tag, is_oriented=has_tag)

    def ids(self, values: np.ndarray, name: str) -> np.ndarray:
        present = values_in(values)
        has_white = self.is_binary and IGNORE in present and self.values.get(IGNORE, 1) == 1
        if has_white and IGNORE not in self.values and set(present) - {0} == {1, IGNORE}:
            raise UserError(f"{name} holds both 1 and 255. Pass --ignore 255 if 1 means changed, or --map 255=1.")
        ids = [self.values.get(value, int(value == IGNORE) if has_white else value) for value in present]
        if stray := [v for v, i in zip(present, ids, strict=True) if i != IGNORE and not 0 <= i < self.classes]:
            raise UserError(
                f"{name} holds the value {listed(stray)}, and the classes have {self._allowed()}. Pass "
                f"--ignore {stray[0]} if it marks unlabelled pixels or --map {stray[0]}=CLASS, or add it to --classes."
            )
        return translate(values, present, ids)

    def _allowed(self) -> str:
        allowed = [v for v in sorted({*range(self.classes), *self.values}) if self.values.get(v, v) < self.classes]
        is_range = allowed and allowed == list(range(allowed[0], allowed[-1] + 1))
        return f"{allowed[0]} to {allowed[-1]}" if is_range else listed(allowed, 20)

    def _values(self, mask: Image.Image) -> tuple[np.ndarray, bool]:
        """(H, W) stored values, and whether they are colours."""
        if mask.mode == "P" and self.colours:
            indices = np.asarray(mask)
            palette = packed_colours(np.array((mask.getpalette() or []) + [0] * 768)[:768].reshape(256, 3))
            used = {int(palette[i]) for i in values_in(indices) if i != IGNORE}
            known = used & self.colours.keys()
            # Editors renumber palettes, so the user's colour table outranks the indices where it applies.
            is_standard = all(_is_grey(colour) for colour in used) or PALETTE.startswith(
                bytes(mask.getpalette() or ())[:48]
            )
            if used == known or not is_standard or any(not _is_grey(colour) for colour in known):
                if palette[IGNORE] not in self.colours:
                    palette[IGNORE] = -1
                return palette[indices], True
        if mask.mode in ("RGB", "RGBA", "CMYK"):
            rgb = np.asarray(mask.convert("RGB"))
            colours = packed_colours(rgb)
            if self.colours.keys() >= set(values_in(colours)) or not _is_grey(colours).all():
                return colours, True
            return rgb[..., 0], False
        plane = np.asarray(mask.getchannel(0) if mask.mode in ("LA", "PA") else mask)
        return (np.where(plane, np.uint8(1), np.uint8(0)) if plane.dtype == bool else plane), False

    def _colour_ids(self, colours: np.ndarray, name: str) -> np.ndarray:
        present, table = values_in(colours), self.colours | {-1: IGNORE}
        if stray := [f"#{colour:06x}" for colour in present if colour not in table]:
            raise UserError(
                f"{name} holds the colour {listed(stray)}, which no class has. Write each class's colour after its "
                f"name in the --classes file (road #804080), or pass --map '{stray[0]}=ignore'."
            )
        return translate(colours, present, [table[colour] for colour in present])


def counted(ids: np.ndarray, png: bytes | None = None) -> Target:
    return Target(png or encode_png(ids), mask_counts(Image.fromarray(ids).histogram()), png is not None)


def require_whole_numbers(values: np.ndarray, name: str) -> None:
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise UserError(f"{name} holds fractions, and a mask holds whole class ids. Threshold it first.")


def align(mask: Image.Image, name: str, header: Header, image_name: str) -> Image.Image:
    """The mask upright, as its image is shown."""
    mask = turned(mask, own_turn := orientation(mask))
    size = (header.width, header.height)
    if mask.size != size and own_turn == 1 and header.orientation > 4 and mask.size == size[::-1]:
        return turned(mask, header.orientation)  # it was drawn on the stored pixels, before their rotation
    require_size(mask.size, name, header, image_name)
    return mask


def require_size(size: tuple[int, int], name: str, header: Header, image_name: str) -> None:
    if size != (header.width, header.height):
        raise UserError(
            f"{name} is {size[0]}x{size[1]}, and its image {image_name} is {header.width}x{header.height}. "
            "Export the labels at the size of the image."
        )


def packed_colours(rgb: np.ndarray) -> np.ndarray:
    return rgb[..., 0].astype(np.int32) << 16 | rgb[..., 1].astype(np.int32) << 8 | rgb[..., 2]


def _is_grey(colour: np.ndarray | int) -> np.ndarray:
    return np.equal(colour, (colour & 255) * 0x010101)


def values_in(values: np.ndarray) -> list[int]:
    if values.dtype == np.uint8:
        return np.flatnonzero(Image.fromarray(values).histogram()).tolist()
    flat = values.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])).tolist()  # masks are mostly long runs


def translate(values: np.ndarray, present: list[int], ids: list[int]) -> np.ndarray:
    if values.dtype != np.uint8:
        return np.array(ids, np.uint8)[np.searchsorted(present, values)]
    if present == ids:
        return values
    table = np.zeros(256, np.uint8)
    table[present] = ids
    return np.asarray(Image.fromarray(values).point(table.tolist()))
