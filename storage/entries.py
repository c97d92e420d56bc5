"""Reading one entry of a source into the samples that are packed: an image or a pair, or a volume's slices."""

from typing import NamedTuple

import numpy as np

from .errors import BadImageError, UserError
from .images import Header, read_header
from .masks import MaskRule, counted, require_whole_numbers
from .sources.archives import File
from .sources.source import Entry, MaskFile
from .targets import Target
from .volumes import Volume, cut, read_volume, slice_name


class Loaded(NamedTuple):
    name: str
    header: Header
    inputs: dict[str, tuple[str, bytes]]  # by part: the ending of its name in a tar, and its bytes
    target: Target | None


def load_image(entry: Entry, rule: MaskRule) -> list[Loaded] | str:
    """Or the reason for skipping it."""
    part = ""
    try:
        data = entry.image.read()
        header = read_header(data)
        inputs = {"image": (header.suffix, data)}
        if entry.after:
            part, data = "its later date: ", entry.after.read()
            if (later := read_header(data))[1:3] != header[1:3]:
                raise UserError(f"{entry.after} and {entry.image} differ in size. Align the two dates first.")
            inputs["after"] = (f"after.{later.suffix}", data)
        part = "its mask: "
        target = entry.annotation.target(rule, header, str(entry.image)) if entry.annotation else None
        return [Loaded(entry.name, header, inputs, target)]
    except (BadImageError, FileNotFoundError) as error:
        return _reason(part, error)


def load_volume(entry: Entry, rule: MaskRule) -> list[Loaded] | str:
    part, labels = "", entry.annotation
    try:
        volume = read_volume(data := entry.image.read(), entry.name, "image")
        slices, part = cut(volume, entry.name), "its mask: "
        targets: list[Target | None] = [None] * len(slices)
        if isinstance(labels, MaskFile):
            data = data if labels.file == entry.image else labels.data or labels.file.read()
            mask = read_volume(data, labels.file.member or labels.file.url, "label")
            _require_aligned(mask, labels.file, volume, entry.image)
            require_whole_numbers(mask.slices, str(labels.file))
            ids = mask.slices.astype(np.uint8 if 0 <= mask.slices.min() <= mask.slices.max() <= 255 else int)
            targets = [counted(rule.ids(values, str(labels.file))) for values in ids]
    except (BadImageError, FileNotFoundError) as error:
        return _reason(part, error)
    header = Header("npy", volume.slices.shape[2], volume.slices.shape[1], 1)
    return [
        Loaded(slice_name(entry.name, n), header, {"image": ("npy", values), "volume": ("volume.json", place)}, target)
        for n, ((values, place), target) in enumerate(zip(slices, targets, strict=True))
    ]


def _require_aligned(mask: Volume, file: File, volume: Volume, image: File) -> None:
    if mask.slices.shape != volume.slices.shape or (mask.axes and volume.axes and mask.axes != volume.axes):
        ours, theirs = (
            f"{'x'.join(map(str, v.slices.shape[::-1]))} {''.join(map(str, v.axes))}" for v in (mask, volume)
        )
        raise UserError(f"{file} is {ours.strip()}, and {image} is {theirs.strip()}. Save it on the image's grid.")


def _reason(part: str, error: Exception) -> str:
    return part + (str(error) if isinstance(error, BadImageError) else "the file is gone, or is a link to nowhere")
