"""A labelled pool at rest: for each shard a tar, two tables of statistics and a marker. It is a data set again."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from .ahead import REMOTE_THREADS, map_ahead
from .compute import pc
from .dataset import Manifest
from .documents import Document, notes_of, read_table, write_table
from .errors import UserError
from .index import Row, Sample, fingerprint, index_table
from .location import Location, is_partial
from .shards import ShardWriter, checksum, write_shard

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
        self.skipped: dict[str, tuple[str, int]] = {}  # name: the reason, and the file's stamp
        self.statistics: dict[str, list[dict[str, Any]]] = {"images": [], "classes": []}

    def add(self, sample: Sample, record: Record) -> None:
        row, image = sample.row, sample.row.spans["image"]._replace(checksum=checksum(sample.parts["image"]))
        key = f"{self._number:06d}_{len(self.rows):06d}"
        spans = {part: self._tar.add(f"{key}.{part}.png", data) for part, data in record.members.items()}
        self.rows.append(row._replace(key=key, spans={"image": image} | spans))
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


@dataclass
class Finished:
    """The shards whose outputs are all there, by their markers."""

    job: LabelsRecord
    markers: dict[int, pa.Table]

    @staticmethod
    def read(root: Location, job: LabelsRecord, columns: list[str] | None = None) -> "Finished":
        sizes = {file.name: file.size for file in root.files()}
        numbers = [int(name[7:13]) for name in sizes if re.fullmatch(r"shards/\d{6}\.parquet", name)]
        threads = 0 if root.is_local else REMOTE_THREADS
        tables = map_ahead(lambda number: read_table(root / f"shards/{number:06d}.parquet", columns), numbers, threads)
        markers = {}
        for number, marker in zip(numbers, tables, strict=True):
            if notes_of(marker)["inputs"] != job.inputs:
                raise UserError(
                    f"Shard {number} of {root} came from another model or other settings. Name a new output."
                )
            has_statistics = all(f"stats/{kind}/{number:06d}.parquet" in sizes for kind in SCHEMAS)
            if has_statistics and sizes.get(f"shards/{number:06d}.tar") == notes_of(marker)["bytes"]:
                markers[number] = marker
        return Finished(job, markers)

    @property
    def images(self) -> int:
        return sum(map(len, self.markers.values()))

    @cached_property
    def index(self) -> pa.Table:
        return pa.concat_tables(self.markers.values()).replace_schema_metadata()

    @cached_property
    def skipped(self) -> dict[str, str]:
        """Reasons by name. An image that was mended and labelled later is not among them."""
        reasons = {
            name: why for marker in self.markers.values() for name, (why, _) in notes_of(marker)["skipped"].items()
        }
        mended = (
            self.index["name"].filter(pc.is_in(self.index["name"], pa.array(reasons))).to_pylist() if reasons else []
        )
        return {name: why for name, why in reasons.items() if name not in mended}

    @property
    def skipped_stamps(self) -> list[int]:
        return [stamp for marker in self.markers.values() for _, stamp in notes_of(marker)["skipped"].values()]

    @property
    def is_complete(self) -> bool:
        return self.images + len(self.skipped) >= self.job.pool_images


def clear_unfinished(root: Location, finished: Sequence[int]) -> None:
    """Delete the outputs of shards that were cut short, so that readers of `stats/` never count an image twice."""
    kept = set(finished)
    for file in root.files():
        ours = re.fullmatch(r"(?:shards|stats/images|stats/classes)/(\d{6})\.(?:tar|parquet)", file.name)
        if (ours and int(ours[1]) not in kept) or is_partial(file.name):
            (root / file.name).delete()


def commit_labels(root: Location, finished: Finished, index: pa.Table) -> Manifest:
    """Publish the finished shards as a data set, whose `index` points into the pool for the images."""
    before, job = Manifest.find(root), finished.job
    notes = {number: notes_of(marker) for number, marker in finished.markers.items()}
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
        next_shard=max(notes) + 1,
        skipped=finished.skipped,
    )
    if manifest != before or not read_table(root / manifest.indexes[0]).equals(index):
        manifest.generation += 1
        manifest.indexes = [f"index/{manifest.generation:06d}.parquet"]
        write_table(root / manifest.indexes[0], index)
        manifest.save(root)
    return manifest
