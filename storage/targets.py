"""A sample's target as it is stored: a mask, a list of boxes, or a class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from .images import decode_plane

IGNORE = 255  # in a mask
IGNORED = -1  # the key under which such pixels are counted


class Target(NamedTuple):
    data: bytes
    counts: Mapping[int, int]  # its pixels or boxes, or the image itself, by class id
    is_as_stored: bool = False  # whether `data` is the user's own file
    was_turned: bool = False  # whether it was drawn on the image's stored pixels, before their rotation
    is_oriented: bool = False  # whether it fits the upright image however it was drawn: by a tag, or being empty


class Box(msgspec.Struct, omit_defaults=True, gc=False):
    class_id: int
    box: tuple[float, float, float, float]  # left, top, right and bottom, in the upright image's pixels
    score: float | None = None  # where a model found it
    ignore: bool = False  # a crowd or a difficult object, which is neither learnt nor missed


_BOXES = msgspec.json.Decoder(list[Box])


def numbered_classes(count: int) -> list[str]:
    """The names of classes that the user did not name."""
    return [f"class_{number}" for number in range(count)]


def decode_boxes(data: bytes) -> list[Box]:
    return _BOXES.decode(data)


def encode_boxes(boxes: Sequence[Box]) -> bytes:
    return msgspec.json.encode(boxes)


def mask_counts(histogram: Sequence[int]) -> dict[int, int]:
    return {IGNORED if value == IGNORE else value: count for value, count in enumerate(histogram) if count}


def box_counts(boxes: Sequence[Box]) -> Counter[int]:
    return Counter(box.class_id for box in boxes if not box.ignore)


def counts_in(part: str, data: bytes) -> Mapping[int, int]:
    if part == "mask":
        return mask_counts(decode_plane(data).histogram())
    return box_counts(decode_boxes(data)) if part == "boxes" else {int(data): 1}
