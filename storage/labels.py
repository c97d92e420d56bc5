"""A labelled pool at rest: for each shard a tar, tables of statistics and a marker. It is a data set again."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from .ahead import map_ahead
from .dataset import Dataset, Manifest
from .documents import Document, read_notes, read_table, write_table
from .errors import UserError
from .index import Row, Sample, index_file, index_table, summary
from .location import Location
from .shards import ShardWriter, checksum, shard_file, write_shard
from .statistics import COLUMNS, Record, Statistics, named, statistics_table
from .tasks import KINDS, Kind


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
    views: dict[str, Any]  # those of them that shape the confidence, with none left to choose
    pool: str
    pool_images: int

    @property
    def kinds(self) -> list[str]:
        """Of the tables of statistics."""
        return [kind for kind in COLUMNS if kind != "truth" or "truth" in self.parts]

    @property
    def inputs(self) -> str:
        """Every marker names this, so that two models' labels cannot mix."""
        return xxh3_64_hexdigest(repr((self.model_digest, sorted(self.defining.items()))).encode())


class LabelsShard:
    """One shard being written."""

    def __init__(self, number: int, tar: ShardWriter, kind: Kind) -> None:
        self._number, self._tar, self._kind = number, tar, kind
        self.rows: list[Row] = []
        self.skipped: dict[str, tuple[str, int]] = {}  # name: the reason, and the file's stamp
        self.statistics: list[Statistics] = []

    def add(self, sample: Sample, record: Record) -> None:
        row, key = sample.row, f"{self._number:06d}_{len(self.rows):06d}"
        spans = {part: row.spans[part]._replace(checksum=checksum(sample.parts[part])) for part in self._kind.inputs}
        spans |= {part: self._tar.add(self._kind.member(key, part), data) for part, data in record.members.items()}
        self.rows.append(row._replace(key=key, spans=row.spans | spans))
        self.statistics.append(named(record.statistics, self.rows[-1]))


@contextmanager
def write_labels_shard(root: Location, number: int, job: LabelsRecord) -> Iterator[LabelsShard]:
    """Outputs first, and the marker last."""
    (root / index_file(number)).delete()  # an earlier try may have got that far, with its rows in another order
    with write_shard(root, shard_file(number)) as tar:
        shard = LabelsShard(number, tar, KINDS[job.task])
        yield shard
    counts: Counter[int] = Counter()
    for row in (row for image in shard.statistics for row in image["classes"]):
        counts[row["class_id"]] += row["count"]
    for kind in job.kinds:
        write_table(root / statistics_file(kind, number), statistics_table(kind, shard.statistics))
    notes = {
        "inputs": job.inputs,
        "files": {tar.name: tar.size},
        "skipped": shard.skipped,
        "counts": sorted(counts.items()),
    }
    write_table(root / index_file(number), index_table(shard.rows, job.parts), summary(shard.rows) | notes)


def statistics_file(kind: str, number: int) -> str:
    return f"stats/{kind}/{number:06d}.parquet"


@dataclass
class Finished:
    """The shards whose outputs are all there. A shard's piece of the index is its marker."""

    root: Location
    job: LabelsRecord
    notes: dict[int, dict[str, Any]]  # from each marker's footer

    @staticmethod
    def read(root: Location, job: LabelsRecord) -> "Finished":
        sizes = {file.name: file.size for file in root.walk()}
        numbers = sorted(int(found[1]) for name in sizes if (found := re.fullmatch(r"index/(\d{6,})\.parquet", name)))
        all_notes = map_ahead(lambda number: read_notes(root / index_file(number)), numbers, root.threads)
        finished = Finished(root, job, {})
        for number, notes in zip(numbers, all_notes, strict=True):
            if notes["inputs"] != job.inputs:
                raise UserError(
                    f"Shard {number} of {root} came from another model or other settings. Name a new output."
                )
            has_statistics = all(statistics_file(kind, number) in sizes for kind in job.kinds)
            if has_statistics and notes["files"].items() <= sizes.items():
                finished.notes[number] = notes
        return finished

    def markers(self, columns: list[str] | None = None) -> Iterator[tuple[int, pa.Table]]:
        return map_ahead(lambda n: (n, read_table(self.root / index_file(n), columns)), self.notes, self.root.threads)

    def tables(self, *wanted: tuple[str, list[str] | None]) -> Iterator[list[pa.Table]]:
        """For each shard with any image, these columns of these kinds of statistics. Images keep the index's order."""

        def read(number: int) -> list[pa.Table]:
            return [read_table(self.root / statistics_file(kind, number), columns) for kind, columns in wanted]

        return map_ahead(read, (number for number, notes in self.notes.items() if notes["rows"]), threads=4)

    @property
    def images(self) -> int:
        return sum(notes["rows"] for notes in self.notes.values())

    @cached_property
    def skipped(self) -> dict[str, str]:
        """Reasons by name. An image that was mended and labelled later is not among them."""
        reasons = {name: why for notes in self.notes.values() for name, (why, _) in notes["skipped"].items()}
        for _, marker in self.markers(["name"]) if reasons else ():
            for name in reasons.keys() & marker["name"].to_pylist():
                del reasons[name]
        return reasons

    @property
    def skipped_stamps(self) -> list[int]:
        return [stamp for notes in self.notes.values() for _, stamp in notes["skipped"].values()]

    @property
    def is_complete(self) -> bool:
        return self.images + len(self.skipped) >= self.job.pool_images

    def clear_the_rest(self) -> None:
        """Delete the outputs of shards that were cut short, so that readers of `stats/` never count an image twice."""
        ours = re.compile(r"(?:index|shards|stats/\w+)/(\d{6,})\.(?:tar|parquet)")  # markers go first, as it happens
        self.root.clear(lambda name: (found := ours.fullmatch(name)) and int(found[1]) not in self.notes)

    @cached_property
    def dataset(self) -> Dataset:
        """The finished shards, whether or not they have been published."""
        job = self.job
        manifest = Manifest(task=job.task, parts=job.parts, classes=job.classes, skipped=self.skipped)
        manifest.model = job.model_digest
        for number, notes in self.notes.items():
            manifest.add_shard(number, notes)
        return Dataset(self.root, manifest)

    def commit(self) -> None:
        """Publish the shards as a data set."""
        before, manifest = Manifest.find(self.root), self.dataset.manifest
        manifest.generation = before.generation if before else 0
        if manifest != before:
            manifest.generation += 1
            manifest.save(self.root)
