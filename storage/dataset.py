"""A data set: tars, a Parquet index, and the manifest that commits them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from .ahead import map_ahead
from .documents import Document, read_table
from .errors import DamagedError, UserError
from .index import Row, Sample, index_file, index_rows, read_samples, span_columns
from .location import Location, Where
from .masks import IGNORE
from .shards import Span, locate


class Manifest(Document):
    FILE = "manifest.json"
    FORMAT = "labelmill-dataset"

    generation: int = 0
    task: str
    parts: list[str]
    classes: list[str] = []
    images: int = 0
    fingerprint: str = ""
    indexes: dict[str, int] = {}  # the Parquet files which, in this order, make up the index, and their rows
    shards: dict[str, int] = {}  # the size of each tar
    next_shard: int = 0
    sides: list[int] = []  # the shortest and the longest side of any image
    pixels: dict[int, int] = {}  # by class id, with 255 for the ignored
    skipped: dict[str, str] = {}  # name: reason

    def add_shard(self, number: int, notes: dict[str, Any]) -> None:
        """Take in a finished shard, by the notes in its index file."""
        self.next_shard = max(self.next_shard, number + 1)
        if notes["rows"]:
            self.images += notes["rows"]
            self.fingerprint = xxh3_64_hexdigest((self.fingerprint + notes["fingerprint"]).encode())
            self.indexes[index_file(number)] = notes["rows"]
            self.shards |= notes["files"]
            self.sides = [min(sides := self.sides + notes["sides"]), max(sides)]
            for value, count in notes["pixels"]:
                self.pixels[value] = self.pixels.get(value, 0) + count

    @property
    def present_classes(self) -> list[int]:
        return sorted(self.pixels.keys() - {IGNORE})


@dataclass
class Dataset:
    """One generation of a data set. The samples in an index file never change, so holding the manifest pins them."""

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

    @property
    def is_labeled(self) -> bool:
        return len(self.manifest.parts) > 1

    @cached_property
    def pieces(self) -> list[str]:
        """The index files."""
        return list(self.manifest.indexes)

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each piece, and then the number of rows."""
        return [0, *accumulate(self.manifest.indexes.values())]

    def piece(self, number: int, columns: list[str] | None = None) -> pa.Table:
        table = read_table(file := self.location / self.pieces[number], columns)
        if len(table) != self.manifest.indexes[self.pieces[number]]:
            raise DamagedError(f"{file} does not have the rows that the manifest says. Restore it from a copy.")
        return table

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        numbers = range(len(self.pieces))
        return map_ahead(lambda number: self.piece(number, columns), numbers, self.location.threads)

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([table[name].to_numpy().copy() for table in self.tables([name])])

    def rows(self, numbers: Iterable[int], parts: Sequence[str]) -> Iterator[tuple[int, Row]]:
        """Some rows with their numbers, at the cost of reading the pieces that hold them."""
        for piece, group in groupby(sorted(numbers), lambda number: bisect_right(self.starts, number) - 1):
            own = list(group)
            yield from zip(
                own, index_rows(self.piece(piece).take(np.array(own) - self.starts[piece]), parts), strict=True
            )

    def name_of(self, number: int) -> str:
        return next(self.rows([number], ["image"]))[1].name

    def scan(self, parts: Sequence[str], start: int = 0, stop: int | None = None) -> Iterator[Sample]:
        """The samples from `start` to `stop`, each once and in order."""
        stop = len(self) if stop is None else stop
        for piece in range(bisect_right(self.starts, start) - 1, bisect_right(self.starts, stop - 1)):
            first = self.starts[piece]
            yield from read_samples(
                self.location, index_rows(self.piece(piece)[max(0, start - first) : stop - first], parts)
            )

    def verify(self) -> list[str]:
        """Read every byte that the index names. Returns what is wrong, one line for each damaged file."""
        problems = []
        for name, size in self.manifest.shards.items():
            file = locate(self.location, name)
            if file.is_file() and (found := file.stat().size) != size:
                problems.append(f"{file} has {found} bytes, and should have {size}")
        for start, stop in pairwise(self.starts):
            try:
                for _ in self.scan(self.manifest.parts, start, stop):
                    pass
            except UserError as error:
                problems.append(str(error))
        return problems


class SpanIndex:
    """All that random access needs of an index, in 24 bytes for each sample and part."""

    _KIND = np.dtype([("file", np.uint32), ("offset", np.int64), ("size", np.uint32), ("checksum", np.uint64)])

    def __init__(self, dataset: Dataset, parts: Sequence[str]) -> None:
        self._spans = {part: np.empty(len(dataset), self._KIND) for part in parts}
        files: dict[str, int] = {}
        for start, table in zip(dataset.starts, dataset.tables(span_columns(parts)), strict=False):
            for part, spans in self._spans.items():
                own, names = (
                    spans[start : start + len(table)],
                    table[f"{part}_file"].combine_chunks().dictionary_encode(),
                )
                numbers = np.array([files.setdefault(name, len(files)) for name in names.dictionary.to_pylist()])
                own["file"] = numbers[names.indices.to_numpy()]
                for field in Span._fields[1:]:
                    own[field] = table[f"{part}_{field}"].to_numpy()
        self.files = list(files)

    @property
    def total_bytes(self) -> int:
        return sum(int(spans["size"].sum(dtype=np.int64)) for spans in self._spans.values())

    def __getitem__(self, row: int) -> Row:
        """Only the row's spans are filled in."""
        fields = {part: spans[row].item() for part, spans in self._spans.items()}
        return Row("", "", 0, 0, 0, {part: Span(self.files[file], *rest) for part, (file, *rest) in fields.items()})
