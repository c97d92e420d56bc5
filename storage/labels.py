"""A labelled pool at rest: for each shard a tar, two tables of statistics and a marker. It is a data set again."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from .dataset import Manifest
from .documents import Document, notes_of, read_table, write_table
from .errors import UserError
from .index import Row, fingerprint, index_table
from .location import PARTIAL, Location
from .shards import ShardWriter, write_shard

BINS = 100  # of confidence, 1% each, so that any threshold in whole percents is exact

_STATISTICS = {
    "pixels": pa.int64(),
    "confidence": pa.float32(),
    "entropy": pa.float32(),
    "histogram": pa.list_(pa.int32(), BINS),
}
_NAMES = {"key": pa.string(), "name": pa.string()}
SCHEMAS = {
    "images": pa.schema(_NAMES | {"width": pa.int32(), "height": pa.int32()} | _STATISTICS),
    "classes": pa.schema(_NAMES | {"class_id": pa.int16(), "class": pa.string()} | _STATISTICS),
}


class Record(NamedTuple):
    """What is stored for one image."""

    members: dict[str, bytes]  # PNGs by part
    statistics: dict[str, Any]
    by_class: list[dict[str, Any]]


class LabelsRecord(Document):
    FILE = "labels.json"
    FORMAT = "labelmill-labels"

    model: str
    model_digest: str
    task: str
    classes: list[str]
    parts: list[str]
    config: dict[str, Any]
    defining: dict[str, Any]  # the settings that shape the labels
    pool: str
    pool_images: int

    @property
    def inputs(self) -> str:
        """Every marker names this, so that two models' labels cannot mix."""
        return xxh3_64_hexdigest(repr((self.model_digest, sorted(self.defining.items()))).encode())


class LabelsShard:
    """One shard being written."""

    def __init__(self, number: int, tar: ShardWriter) -> None:
        self._number, self._tar = number, tar
        self.rows: list[Row] = []
        self.skipped: dict[str, str] = {}
        self.statistics: dict[str, list[dict[str, Any]]] = {"images": [], "classes": []}

    def add(self, row: Row, record: Record) -> None:
        key = f"{self._number:06d}_{len(self.rows):06d}"
        spans = {part: self._tar.add(f"{key}.{part}.png", data) for part, data in record.members.items()}
        self.rows.append(row._replace(key=key, spans=row.spans | spans))
        names = {"key": key, "name": row.name}
        self.statistics["images"].append(names | {"width": row.width, "height": row.height} | record.statistics)
        self.statistics["classes"] += [names | statistics for statistics in record.by_class]


@contextmanager
def write_labels_shard(root: Location, number: int, job: LabelsRecord) -> Iterator[LabelsShard]:
    """Outputs first, and the marker last."""
    with write_shard(root, f"shards/{number:06d}.tar") as tar:
        shard = LabelsShard(number, tar)
        yield shard
    for kind, rows in shard.statistics.items():
        write_table(statistics_file(root, kind, number), pa.Table.from_pylist(rows, SCHEMAS[kind]))
    pixels = np.zeros(len(job.classes), np.int64)
    for row in shard.statistics["classes"]:
        pixels[row["class_id"]] += row["pixels"]
    notes = {"inputs": job.inputs, "bytes": tar.size, "skipped": shard.skipped, "pixels": pixels.tolist()}
    write_table(root / f"shards/{number:06d}.parquet", index_table(shard.rows, job.parts), notes)


def statistics_file(root: Location, kind: str, number: int) -> Location:
    return root / f"stats/{kind}/{number:06d}.parquet"


def finished_shards(root: Location) -> list[int]:
    names = (file.name for file in (root / "shards").files())
    return [int(name[:6]) for name in names if re.fullmatch(r"\d{6}\.parquet", name)]


def read_markers(root: Location, job: LabelsRecord, columns: list[str] | None = None) -> dict[int, pa.Table]:
    """The markers of the shards whose outputs are all there."""
    sizes = {file.name: file.size for file in root.files()}
    markers = {}
    for number in finished_shards(root):
        marker = read_table(root / f"shards/{number:06d}.parquet", columns)
        if notes_of(marker)["inputs"] != job.inputs:
            raise UserError(f"Shard {number} of {root} was labelled by another model or other settings. Name a new output.")
        has_statistics = all(f"stats/{kind}/{number:06d}.parquet" in sizes for kind in SCHEMAS)
        if has_statistics and sizes.get(f"shards/{number:06d}.tar") == notes_of(marker)["bytes"]:
            markers[number] = marker
    return markers


def clear_unfinished(root: Location, finished: Sequence[int]) -> None:
    """Delete the outputs of shards that were cut short, so that readers of `stats/` never count an image twice."""
    kept = set(finished)
    for file in root.files():
        ours = re.fullmatch(r"(?:shards|stats/images|stats/classes)/(\d{6})\.(?:tar|parquet)", file.name)
        if (ours and int(ours[1]) not in kept) or file.name.endswith(PARTIAL):
            (root / file.name).delete()


def commit_labels(root: Location, job: LabelsRecord, markers: dict[int, pa.Table], index: pa.Table) -> Manifest:
    """Publish the finished shards as a data set, whose `index` points into the pool for the images."""
    before = Manifest.find(root)
    notes = {number: notes_of(marker) for number, marker in markers.items()}
    manifest = Manifest(
        generation=before.generation if before else 0,
        task=job.task,
        parts=job.parts,
        classes=job.classes,
        images=len(index),
        fingerprint=fingerprint(index),
        indexes=before.indexes if before else [],
        shards={f"shards/{number:06d}.tar": note["bytes"] for number, note in notes.items()},
        class_pixels=np.sum([note["pixels"] for note in notes.values()], axis=0).tolist(),
        skipped={name: reason for note in notes.values() for name, reason in note["skipped"].items()},
    )
    if manifest != before or not read_table(root / manifest.indexes[0]).equals(index):
        manifest.generation += 1
        manifest.indexes = [f"index/{manifest.generation:06d}.parquet"]
        write_table(root / manifest.indexes[0], index)
        manifest.save(root)
    return manifest
