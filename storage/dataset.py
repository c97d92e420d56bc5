"""A data set: tars, a Parquet index, and the manifest that commits them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from .ahead import map_ahead
from .documents import Document, read_table
from .errors import DamagedError, UserError
from .index import HashLookup, Row, Sample, index_file, index_rows, name_hashes, read_samples, span_columns, spans_of
from .location import Location, Where
from .shards import Span, locate, read_spans
from .targets import IGNORED
from .tasks import KINDS, Kind
from .volumes import volume_numbers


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
    counts: dict[int, int] = {}  # of pixels, boxes or images by class id, with -1 for the ignored
    skipped: dict[str, str] = {}  # name: reason
    model: str | None = None  # the digest of the weights that made the labels, if a model did

    def add_shard(self, number: int, notes: dict[str, Any]) -> None:
        """Take in a finished shard, by the notes in its index file."""
        self.next_shard = max(self.next_shard, number + 1)
        if notes["rows"]:
            self.images += notes["rows"]
            self.fingerprint = xxh3_64_hexdigest((self.fingerprint + notes["fingerprint"]).encode())
            self.indexes[index_file(number)] = notes["rows"]
            self.shards |= notes["files"]
            self.sides = [min(sides := self.sides + notes["sides"]), max(sides)]
            for value, count in notes["counts"]:
                self.counts[value] = self.counts.get(value, 0) + count

    @property
    def kind(self) -> Kind:
        return KINDS[self.task]

    @property
    def labeled_parts(self) -> list[str]:
        return [*self.kind.inputs, self.kind.target]

    @property
    def has_confidence(self) -> bool:
        """Boxes carry their own."""
        return "confidence" in self.parts or bool(self.model and "boxes" in self.parts)

    @property
    def shares(self) -> np.ndarray:
        """Each class's share of the labels."""
        counts = np.array([self.counts.get(number, 0) for number in range(len(self.classes))])
        return counts / max(1, counts.sum())

    @property
    def present_classes(self) -> list[int]:
        return sorted(self.counts.keys() - {IGNORED})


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
        return self.manifest.kind.target in self.manifest.parts

    def require_inputs(self, task: str) -> None:
        """A pool of plain images serves any task that takes those."""
        if self.manifest.kind.inputs != KINDS[task].inputs:
            raise UserError(f"{self.location} was packed for {self.manifest.task}. Pack it again with --task {task}.")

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

    @cached_property
    def units(self) -> np.ndarray:
        """For each row, the number of what must not be split: its volume, or else the image itself."""
        if self.manifest.kind.has_volumes:
            return volume_numbers(self.column("name"))
        return np.arange(len(self))

    def by_unit(self, values: np.ndarray) -> np.ndarray:
        """For each row, the mean over its unit."""
        if self.manifest.kind.has_volumes:
            return (np.bincount(self.units, values) / np.bincount(self.units))[self.units]
        return values

    def identities(self) -> Iterator[np.ndarray]:
        """For each piece, a digest of each sample's inputs."""
        for table in self.tables([f"{part}_checksum" for part in self.manifest.kind.inputs]):
            yield np.asarray(sum(column.to_numpy() for column in table.columns))

    def rows_also_in(self, other: "Dataset") -> np.ndarray:
        """Those whose very bytes the other holds too. Memory grows with the other alone."""
        lookup = HashLookup(np.concatenate(list(other.identities())))
        pieces = zip(self.starts, self.identities(), strict=False)
        return np.concatenate([start + np.flatnonzero(lookup.rows(own) >= 0) for start, own in pieces])

    def rows(self, numbers: Iterable[int], parts: Sequence[str]) -> Iterator[tuple[int, Row]]:
        """Some rows with their numbers, at the cost of reading the pieces that hold them."""
        for piece, group in groupby(sorted(numbers), lambda number: bisect_right(self.starts, number) - 1):
            own = list(group)
            yield from zip(
                own, index_rows(self.piece(piece).take(np.array(own) - self.starts[piece]), parts), strict=True
            )

    def name_hashes(self) -> np.ndarray:
        return np.concatenate([name_hashes(table["name"].to_pylist()) for table in self.tables(["name"])])

    def rows_named_as(self, other: "Dataset") -> np.ndarray:
        """For each of the other's rows, the row here of the same name, or -1."""
        return HashLookup(self.name_hashes()).rows(other.name_hashes())

    def names(self, numbers: np.ndarray) -> list[str]:
        found = dict(self.rows(set(numbers.tolist()), ["image"]))
        return [found[number].name for number in numbers.tolist()]

    def name_of(self, number: int) -> str:
        return self.names(np.array([number]))[0]

    def samples(self, numbers: Iterable[int], parts: Sequence[str]) -> Iterator[Sample]:
        """Some samples, each once and in the order in which they are stored."""
        rows = (row for _, row in self.rows(numbers, parts))
        while some := list(islice(rows, 1000)):
            yield from read_samples(self.location, some)

    def scan(self, parts: Sequence[str]) -> Iterator[Sample]:
        return self.samples(range(len(self)), parts)

    def verify(self) -> list[str]:
        """Read every byte that the index names. Returns what is wrong, one line for each damaged file."""
        problems = []
        for name, size in self.manifest.shards.items():
            file = locate(self.location, name)
            if file.is_file() and (found := file.stat().size) != size:
                problems.append(f"{file} has {found} bytes, and should have {size}")
        for number in range(len(self.pieces)):
            try:
                table = self.piece(number)
                spans = sorted(span for part in self.manifest.parts for span in spans_of(table, part))
                for _ in read_spans(self.location, spans):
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
