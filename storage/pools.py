"""The images to be labelled, and which of them an output already holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .dataset import Dataset
from .documents import notes_of
from .errors import UserError, listed
from .location import Location
from .shards import locate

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

    @staticmethod
    def open(location: Location) -> "Pool":
        dataset = Dataset.open(location)
        files = dataset.index["image_file"].combine_chunks().dictionary_encode()
        absolute = pa.array([locate(location, file).url for file in files.dictionary.to_pylist()]).take(files.indices)
        index = dataset.index.select(POOL_COLUMNS).set_column(POOL_COLUMNS.index("image_file"), "image_file", absolute)
        return Pool(location, index, dataset.shard_ranges("image"))

    def units(self, markers: dict[int, pa.Table], output: Location) -> Iterator[Unit]:
        """What is still to do, shard by shard. Refuses a pool that no longer holds what was labelled."""
        todo = np.ones(len(self.index), bool)
        if markers:
            todo[self._positions(pa.concat_tables(markers.values()), output)] = False
            skipped = pa.array([name for m in markers.values() for name in notes_of(m)["skipped"]], pa.string())
            todo &= ~pc.is_in(self.index["name"], skipped).to_numpy()
        numbers = (number for number in count() if number not in markers)
        for start, stop in self.shards:
            if todo[start:stop].any():
                yield Unit(next(numbers), self.index[start:stop].filter(todo[start:stop]))

    def joined(self, markers: Sequence[pa.Table], output: Location) -> pa.Table:
        """The markers' rows as one index, pointing at the images where the pool has them now."""
        index = pa.concat_tables(markers).replace_schema_metadata()
        here = self.index.take(self._positions(index, output))
        for name in ("image_file", "image_offset"):
            index = index.set_column(index.column_names.index(name), name, here[name])
        return index

    def _positions(self, labeled: pa.Table, output: Location) -> np.ndarray:
        positions = pc.index_in(labeled["name"], self.index["name"].combine_chunks())
        here = self.index.take(positions)
        same = pc.coalesce(*(pc.equal(here[c], labeled[c]) for c in ("image_checksum", "stamp")), False)
        if changed := labeled["name"].filter(pc.invert(same)).to_pylist():
            raise UserError(
                f"{output} holds labels for images that {self.location} lacks or that have changed: {listed(changed)}. "
                "Give the same pool, which may have grown, or name a new output."
            )
        return positions.to_numpy()
