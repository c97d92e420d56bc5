"""Masks in the forms that other tools read. A format is one function and one line in FORMATS."""

import io
import json
from collections.abc import Callable, Iterator
from colorsys import hsv_to_rgb
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image
from pycocotools import mask as rle

from .ahead import map_ahead
from .compute import pc
from .dataset import Dataset
from .documents import read_table
from .errors import UserError
from .images import decode_image, decode_plane, encode_png
from .index import Sample, index_rows, read_samples
from .location import Location
from .masks import IGNORE, PALETTE, values_in
from .sources.cityscapes import LABEL_IDS
from .sources.tree import safe_name

Thresholds = int | tuple[int, ...]  # in percent: one for all classes, or one for each
# Hues a golden angle apart. On a photograph, the dark reds of the PNG palette all look the same.
TINTS = bytes(
    round(255 * part)
    for n in range(256)
    for part in hsv_to_rgb((0.58 + 0.382 * n) % 1, 0.9 - 0.3 * (n // 5 % 2), 1 - 0.35 * (n // 8 % 2))
)


def mask_of(sample: Sample, least_confidence: Thresholds) -> np.ndarray:
    """Class ids, with 255 where the confidence in percent is below `least_confidence`."""
    mask = decode_plane(sample.parts["mask"])
    if not least_confidence:
        return np.asarray(mask)
    confidence = decode_plane(sample.parts["confidence"]).resize(mask.size, Image.Resampling.BILINEAR)
    ids, least = np.asarray(mask), np.array(least_confidence, np.uint8)
    return np.where(np.asarray(confidence) >= (least[ids] if least.ndim else least), ids, np.uint8(IGNORE))


def overlay(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """The image tinted in its classes' colours. Ignored pixels stay as they are."""
    colours = Image.fromarray(mask)
    opacity = colours.point([140] * IGNORE + [0])
    colours.putpalette(TINTS)
    return Image.composite(colours.convert("RGB"), image, opacity)


def _png(sample: Sample, least_confidence: Thresholds) -> bytes:
    stored = sample.parts["mask"]
    return (
        stored if not least_confidence and PALETTE in stored else encode_png(mask_of(sample, least_confidence), PALETTE)
    )


def _overlay(sample: Sample, least_confidence: Thresholds) -> bytes:
    sink = io.BytesIO()
    overlay(decode_image(sample.parts["image"]), mask_of(sample, least_confidence)).save(sink, "JPEG", quality=90)
    return sink.getvalue()


def _cityscapes(sample: Sample, least_confidence: Thresholds) -> bytes:
    label_ids = np.zeros(256, np.uint8)  # 0 is Cityscapes' "unlabeled"
    label_ids[: len(LABEL_IDS)] = list(LABEL_IDS.values())
    return encode_png(label_ids[mask_of(sample, least_confidence)])


def _coco(sample: Sample, least_confidence: Thresholds) -> bytes:
    """One image's annotations without their ids, as a line of JSON: one region for each class."""
    mask, regions = mask_of(sample, least_confidence), []
    columns = np.asfortranarray(mask)
    for value in values_in(mask):
        if value != IGNORE:
            region: Any = rle.encode((columns == value).view(np.uint8))
            shape = {"size": region["size"], "counts": region["counts"].decode()}
            measures = {"area": int(rle.area(region)), "bbox": rle.toBbox(region).tolist()}
            regions.append({"category_id": value, "segmentation": shape, "iscrowd": 0} | measures)
    return json.dumps(regions).encode()


class Format(NamedTuple):
    encode: Callable[[Sample, Thresholds], bytes]
    suffix: str | None  # of each image's file, or None where all go into one
    parts: tuple[str, ...] = ("mask",)


FORMATS = {
    "png": Format(_png, ".png"),
    "overlay": Format(_overlay, ".jpg", ("image", "mask")),
    "cityscapes": Format(_cityscapes, ".png"),
    "coco": Format(_coco, None),
}


def plain_file_names(names: pa.ChunkedArray, suffix: str) -> pa.ChunkedArray:
    return pc.replace_substring_regex(names, r"(\.[^./]*)?$", suffix, max_replacements=1)


def file_names(names: pa.ChunkedArray, suffix: str) -> pa.ChunkedArray:
    """Each name with its suffix replaced. Names that would then meet, in any letter case, keep their old suffix too."""
    files = plain_file_names(names, suffix)
    numbers = pc.cast(pa.array(np.arange(len(names))), pa.string())
    for middle in ("", pc.binary_join_element_wise(".", numbers, "")):
        folded = pc.utf8_lower(files).combine_chunks().dictionary_encode().indices.to_numpy()
        files = pc.if_else(
            np.bincount(folded)[folded] > 1, pc.binary_join_element_wise(names, middle, suffix, ""), files
        )
    return files


class ExportUnit(NamedTuple):
    marker: Location
    piece: Location  # of the source's index
    targets: list[tuple[str, bool]]  # where each image has a file: its name, and whether the destination listed it


@dataclass(frozen=True)
class Exporter:
    """Exports one shard's worth of rows, and then writes their marker."""

    source: Location
    dest: Location
    form: str
    least_confidence: Thresholds

    @property
    def parts(self) -> list[str]:
        return [*FORMATS[self.form].parts, *(["confidence"] if self.least_confidence else [])]

    @property
    def is_slow(self) -> bool:
        return self.form != "png" or bool(self.least_confidence)

    def __call__(self, unit: ExportUnit) -> int:
        """Returns how many files were there already."""
        form = FORMATS[self.form]
        samples = read_samples(self.source, index_rows(read_table(unit.piece), self.parts))
        encoded = (form.encode(sample, self.least_confidence) for sample in samples)
        if form.suffix is None:
            unit.marker.write(b"\n".join(encoded))
            return 0
        files = ((*target, data) for target, data in zip(unit.targets, encoded, strict=True))
        found = sum(map_ahead(self._store, files, self.dest.threads))
        unit.marker.write(b"")
        return found

    def _store(self, file: tuple[str, bool, bytes]) -> bool:
        name, exists, data = file
        target = self.dest / safe_name(name, str(self.source))
        exists = target.is_file() if target.is_local else exists  # a local file system may fold letter case
        if not exists:
            target.write(data)
        elif target.read() != data:
            raise UserError(f"{target} exists with other contents, and is never overwritten. Export to a new folder.")
        return exists


def coco_document(dataset: Dataset, markers: list[Location], description: str) -> Iterator[str]:
    """The JSON text in pieces, from the markers of all units. Image and annotation ids count from 1."""
    categories = [{"id": number, "name": name} for number, name in enumerate(dataset.manifest.classes)]
    yield f'{{"info":{json.dumps({"description": description})},"categories":{json.dumps(categories)},"images":['
    rows = (row for table in dataset.tables(["name", "width", "height"]) for row in table.to_pylist())
    for number, row in enumerate(rows, 1):
        yield "," * (number > 1) + json.dumps({"id": number, "file_name": row.pop("name")} | row)
    yield '],"annotations":['
    lines = (line for marker in markers for line in marker.read().splitlines())
    regions = ({"image_id": image} | region for image, line in enumerate(lines, 1) for region in json.loads(line))
    for number, region in enumerate(regions, 1):
        yield "," * (number > 1) + json.dumps({"id": number} | region)
    yield "]}\n"
