"""A data set: tars, a Parquet index, and the manifest that commits them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from .documents import Document, read_table
from .errors import DamagedError, UserError
from .index import Row, Sample, index_rows, read_samples
from .location import Location, Where
from .shards import locate

ROWS_AT_ONCE = 4096  # bounds the index rows that exist as Python objects


class Manifest(Document):
    FILE = "manifest.json"
    FORMAT = "labelmill-dataset"

    generation: int = 0
    task: str
    parts: list[str]
    classes: list[str] = []
    images: int = 0
    fingerprint: str = ""
    indexes: list[str] = []  # Parquet files which, in this order, make up the index
    shards: dict[str, int] = {}  # the size of each tar
    next_shard: int = 0
    class_pixels: list[int] = []
    ignored_pixels: int = 0
    skipped: dict[str, str] = {}  # name: reason


@dataclass
class Dataset:
    """One generation of a data set. Index files never change, so holding the manifest pins the contents."""

    location: Location
    manifest: Manifest

    @staticmethod
    def open(where: Where) -> "Dataset":
        location = Location.of(where)
        manifest = Manifest.find(location)
        if manifest is None:
            raise UserError(
                f"{location} is not a data set: it has no {Manifest.FILE}. "
                "Check the path, make one with `labelmill pack`, or finish the command that was writing it."
            )
        return Dataset(location, manifest)

    def __len__(self) -> int:
        return self.manifest.images

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.location, self.manifest)  # a worker reads the index for itself

    @property
    def is_labeled(self) -> bool:
        return len(self.manifest.parts) > 1

    @property
    def is_local(self) -> bool:
        return self.location.is_local and not any("://" in file.as_py() for file in self.index["image_file"].unique())

    @cached_property
    def index(self) -> pa.Table:
        index = pa.concat_tables(read_table(self.location / file) for file in self.manifest.indexes)
        if len(index) != len(self):
            raise DamagedError(f"The index of {self.location} has {len(index)} rows, and its manifest says {len(self)}")
        return index

    def row(self, number: int, parts: Sequence[str]) -> Row:
        return index_rows(self.index.slice(number, 1), parts)[0]

    def read(self, row: Row) -> Sample:
        return next(read_samples(self.location, [row]))

    def scan(self, parts: Sequence[str], start: int = 0, stop: int | None = None) -> Iterator[Sample]:
        """The samples from `start` to `stop`, each once and in order."""
        for batch in self.index[start:stop].to_batches(ROWS_AT_ONCE):
            yield from read_samples(self.location, index_rows(pa.table(batch), parts))

    def shard_ranges(self, part: str) -> list[tuple[int, int]]:
        """The (start, stop) of each run of rows whose `part` lies in one file."""
        files = self.index[f"{part}_file"].combine_chunks().dictionary_encode().indices.to_numpy()
        return list(pairwise([0, *(np.flatnonzero(np.diff(files)) + 1).tolist(), len(self)]))

    def verify(self) -> list[str]:
        """Read every byte that the index names. Returns what is wrong, one line for each damaged file."""
        problems = []
        for name, size in self.manifest.shards.items():
            file = locate(self.location, name)
            if file.is_file() and (found := file.stat().size) != size:
                problems.append(f"{file} has {found} bytes, and should have {size}")
        for start, stop in self.shard_ranges(self.manifest.parts[-1]):
            try:
                for _ in self.scan(self.manifest.parts, start, stop):
                    pass
            except UserError as error:
                problems.append(str(error))
        return problems
