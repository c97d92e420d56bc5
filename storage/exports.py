"""Labels in the forms that other tools read. A format is one function and one line in FORMATS."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from pycocotools import mask as rle

from .ahead import map_ahead
from .compute import pc
from .dataset import Dataset
from .documents import read_table
from .errors import UserError
from .images import encode_png
from .index import Sample, index_rows, read_samples
from .location import Location
from .masks import PALETTE, values_in
from .readings import Reading, mask_of
from .sources.cityscapes import LABEL_IDS
from .sources.tree import safe_name
from .targets import IGNORE, Box


def _png(sample: Sample, reading: Reading) -> bytes:
    stored = sample.parts["mask"]
    return stored if not reading.least and PALETTE in stored else encode_png(mask_of(sample, reading.least), PALETTE)


def _overlay(sample: Sample, reading: Reading) -> bytes:
    reading.picture(sample, [reading.kind.target]).save(sink := io.BytesIO(), "JPEG", quality=90)
    return sink.getvalue()


def _cityscapes(sample: Sample, reading: Reading) -> bytes:
    label_ids = np.zeros(256, np.uint8)  # 0 is Cityscapes' "unlabeled"
    label_ids[: len(LABEL_IDS)] = list(LABEL_IDS.values())
    return encode_png(label_ids[mask_of(sample, reading.least)])


def _coco(sample: Sample, reading: Reading) -> bytes:
    """One image's annotations without their ids, as a line of JSON objects with tabs between them."""
    own = _regions(mask_of(sample, reading.least)) if reading.kind.has_masks else map(_object, reading.boxes(sample))
    return b"\t".join(map(msgspec.json.encode, own))


def _regions(mask: np.ndarray) -> Iterator[dict[str, Any]]:
    columns = np.asfortranarray(mask)
    for value in values_in(mask):
        if value != IGNORE:
            region: Any = rle.encode((columns == value).view(np.uint8))
            shape = {"size": region["size"], "counts": region["counts"].decode()}
            measures = {"area": int(rle.area(region)), "bbox": rle.toBbox(region).tolist()}
            yield {"category_id": value, "segmentation": shape, "iscrowd": 0} | measures


def _object(box: Box) -> dict[str, Any]:
    """To a thousandth of a pixel, and not by `round`, whose decimal digits would take half of the export's time."""
    left, top, right, bottom = box.box
    width, height = int(1000 * (right - left) + 0.5), int(1000 * (bottom - top) + 0.5)
    fields = {"bbox": (left, top, width / 1000, height / 1000), "area": width * height / 1e6}
    fields["category_id"], fields["iscrowd"] = box.class_id + 1, int(box.ignore)
    return fields if box.score is None else fields | {"score": box.score}


def _coco_document(dataset: Dataset, markers: list[Location]) -> Iterator[bytes]:
    """Image and annotation ids count from 1, and so do the categories of boxes, where tools keep 0 for background."""
    manifest = dataset.manifest
    info = {"description": "Model-labelled with Labelmill" if manifest.model else "Exported by Labelmill"}
    info |= {"ignore_uncovered": True} if manifest.kind.has_masks else {}  # COCO has no value for ignore
    categories = [{"id": n, "name": name} for n, name in enumerate(manifest.classes, int(not manifest.kind.has_masks))]
    yield f'{{"info":{json.dumps(info)},"categories":{json.dumps(categories)},"images":['.encode()
    rows = (row for table in dataset.tables(["name", "width", "height"]) for row in table.to_pylist())
    for number, row in enumerate(rows, 1):
        yield b"," * (number > 1) + json.dumps({"id": number, "file_name": row.pop("name")} | row).encode()
    yield b'],"annotations":['
    lines = (line for marker in markers for line in marker.read().split(b"\n"))
    count = 0
    for image, line in enumerate(lines, 1):
        own = list(enumerate(line.split(b"\t") if line else (), count + 1))
        yield b"".join(b'%b{"id":%d,"image_id":%d,%b' % (b"," * (n > 1), n, image, text[1:]) for n, text in own)
        count += len(own)
    yield b"]}\n"


def _csv(sample: Sample, reading: Reading) -> bytes:
    """Below the threshold the class is empty. A spreadsheet would run text that starts as a formula does."""
    number, sink = reading.class_id(sample), io.StringIO()
    texts = [sample.row.name, reading.classes[number] if number >= 0 else ""]
    texts = ["'" * text.startswith(("=", "+", "-", "@", "\t", "\r")) + text for text in texts]
    csv.writer(sink).writerow([*texts, sample.parts.get("confidence", b"").decode()])
    return sink.getvalue().rstrip("\r\n").encode()


def _csv_document(dataset: Dataset, markers: list[Location]) -> Iterator[bytes]:
    yield b"name,class,confidence\n"
    yield from (marker.read() + b"\n" for marker in markers)


class Format(NamedTuple):
    encode: Callable[[Sample, Reading], bytes]
    file: str  # the suffix of each image's file, or the name of the one that all go into
    document: Callable[[Dataset, list[Location]], Iterator[bytes]] | None = None  # makes that one from all markers
    shows_image: bool = False


FORMATS = {
    "png": Format(_png, ".png"),
    "overlay": Format(_overlay, ".jpg", shows_image=True),
    "cityscapes": Format(_cityscapes, ".png"),
    "coco": Format(_coco, "annotations.json", _coco_document),
    "csv": Format(_csv, "labels.csv", _csv_document),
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
    reading: Reading
    parts: list[str]

    def __call__(self, unit: ExportUnit) -> int:
        """Returns how many files were there already."""
        form = FORMATS[self.form]
        samples = read_samples(self.source, index_rows(read_table(unit.piece), self.parts))
        encoded = (form.encode(sample, self.reading) for sample in samples)
        if form.document:
            unit.marker.write(b"\n".join(encoded))
            return 0
        files = ((*target, data) for target, data in zip(unit.targets, encoded, strict=True))
        found = sum(map_ahead(lambda file: store(self.dest, *file), files, self.dest.threads))
        unit.marker.write(b"")
        return found


def store(dest: Location, name: str, exists: bool, data: bytes) -> bool:
    """Returns whether the file was there already."""
    target = dest / safe_name(name, str(dest))
    exists = target.is_file() if target.is_local else exists  # a local file system may fold letter case
    if not exists:
        target.write(data)
    elif target.read() != data:
        raise UserError(f"{target} exists with other contents, and is never overwritten. Export to a new folder.")
    return exists
