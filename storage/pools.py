"""The images to be labelled, and which of them an output already holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .compute import pc
from .dataset import Dataset, Manifest
from .errors import UserError, listed
from .images import MAX_BYTES
from .index import Row, index_table
from .labels import Finished
from .location import Location
from .packing import Packing, default_shard_size
from .shards import Span, checksum, locate
from .sources import open_source
from .sources.source import Request

POOL_COLUMNS = ["key", "name", "width", "height", "stamp", "image_file", "image_offset", "image_size", "image_checksum"]


class Unit(NamedTuple):
    """The work of one output shard."""

    number: int
    rows: pa.Table


@dataclass
class Pool:
    location: Location
    index: pa.Table  # its files are absolute
    shards: list[tuple[int, int]]  # row ranges
    notes: list[str]

    @staticmethod
    def open(location: Location) -> "Pool":
        """A data set, or else images as they lie: a folder, a prefix, one file, or tars."""
        if not (manifest := Manifest.find(location)):
            return Pool._unpacked(location)
        dataset = Dataset(location, manifest)
        files = dataset.index["image_file"].combine_chunks().dictionary_encode()
        absolute = pa.array([locate(location, file).url for file in files.dictionary.to_pylist()]).take(files.indices)
        index = dataset.index.select(POOL_COLUMNS).set_column(POOL_COLUMNS.index("image_file"), "image_file", absolute)
        return Pool(location, index, dataset.shard_ranges("image"), [])

    @staticmethod
    def _unpacked(location: Location) -> "Pool":
        if Packing.find(location):
            raise UserError(f"{location} is only partly packed. Run its `labelmill pack` again to finish it.")
        source, rows = open_source(location, Request(unlabeled=True), any_split=True), []
        for entry in source.entries:
            file = entry.image
            if not file.has_byte_range:
                raise UserError(
                    f"{file.url} is compressed, so workers cannot share it. Run `labelmill pack` on it first."
                )
            if file.size > MAX_BYTES:
                raise UserError(f"{file} is larger than {MAX_BYTES:,} bytes. Move it away, or cut it into tiles.")
            rows.append(
                Row("", entry.name, 0, 0, entry.stamp(), {"image": Span(file.url, file.offset, file.size, None)})
            )
        starts = [*range(0, len(rows), default_shard_size(len(rows))), len(rows)]
        return Pool(location, index_table(rows, ["image"]), list(pairwise(starts)), source.notes)

    def units(self, finished: Finished, output: Location) -> Iterator[Unit]:
        """What is still to do, shard by shard. Refuses a pool that no longer holds what was labelled."""
        todo = np.ones(len(self.index), bool)
        if finished.markers:
            self._require_unchanged(finished.index, output)
            todo[self._positions(finished.index).to_numpy()] = False
            todo &= ~np.isin(self.index["stamp"].to_numpy(), np.array(finished.skipped_stamps, np.uint64))
        numbers = (number for number in count() if number not in finished.markers)
        for start, stop in self.shards:
            if todo[start:stop].any():
                yield Unit(next(numbers), self.index[start:stop].filter(todo[start:stop]))

    def relocated(self, labeled: pa.Table) -> pa.Table:
        """The labelled rows, pointing at the images where the pool has them now."""
        here = self.index.take(self._positions(labeled))
        for name in ("image_file", "image_offset"):
            labeled = labeled.set_column(labeled.column_names.index(name), name, here[name])
        return labeled

    def _positions(self, labeled: pa.Table) -> pa.ChunkedArray:
        return pc.index_in(labeled["name"], self.index["name"].combine_chunks())

    def _require_unchanged(self, labeled: pa.Table, output: Location) -> None:
        here = self.index.take(self._positions(labeled))
        same = pc.coalesce(*(pc.equal(here[c], labeled[c]) for c in ("image_checksum", "stamp")), False)

        def has_changed(row: int) -> bool:
            """A loose file's new time or place says nothing yet, so its bytes decide."""
            file, offset, size, known = (here[f"image_{field}"][row].as_py() for field in Span._fields)
            if file is None or known is not None:
                return True
            return checksum(Location(file).read_range(offset, size)) != labeled["image_checksum"][row].as_py()

        if changed := list(islice(filter(has_changed, np.flatnonzero(~same.to_numpy()).tolist()), 5)):
            raise UserError(
                f"{output} holds labels for images that {self.location} lacks or that have changed, such as "
                f"{listed(labeled['name'][row] for row in changed)}. Give the same pool, which may have grown, "
                "or name a new output."
            )
