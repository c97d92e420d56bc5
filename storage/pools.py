"""The images to be labelled, and which of them an output already holds."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .ahead import map_ahead
from .dataset import Dataset, Manifest
from .documents import notes_of, read_table, write_table
from .errors import UserError, listed
from .generations import Packing
from .images import MAX_BYTES
from .index import HashLookup, Row, absolute, index_file, index_rows, index_table, name_hashes, span_columns
from .labels import Finished
from .location import Location
from .shards import Span, checksum, default_shard_size, locate
from .sources import open_source
from .sources.archives import File
from .sources.source import Entry, Request
from .tasks import KINDS


class Todo(NamedTuple):
    """The work of one output shard: a piece of the pool's index, or the chosen rows of one."""

    number: int
    piece: int
    images: int
    chosen: np.ndarray | None


class Unit(NamedTuple):
    """A Todo as a worker gets it."""

    number: int
    rows: list[Row]  # their files are absolute


@dataclass
class Pool:
    location: Location
    dataset: Dataset  # for images that are not packed, an index alone in a temporary folder
    notes: list[str] = field(default_factory=list)
    scratch: Any = None
    has_truth: bool = False  # whether its labels go to the workers too, to be compared with the predictions

    @staticmethod
    def open(location: Location, task: str) -> "Pool":
        """A data set, or else images as they lie: a folder, a prefix, one file, or tars."""
        if manifest := Manifest.find(location):
            (dataset := Dataset(location, manifest)).require_inputs(task)
            return Pool(location, dataset)
        if Packing.find(location):
            raise UserError(f"{location} is only partly packed. Run its `labelmill pack` again to finish it.")
        if KINDS[task].has_volumes:
            raise UserError(f"{location} is not a data set. Cut its volumes first, with `pack --task {task}`.")
        source, scratch = open_source(location, Request(unlabeled=True), task, True), tempfile.TemporaryDirectory()
        parts = list(KINDS[task].inputs)
        dataset = Dataset(Location(scratch.name), Manifest(task=task, parts=parts, images=source.count))
        rows, indexes = map(_loose_row, source.entries), dataset.manifest.indexes
        while piece := list(islice(rows, default_shard_size(source.count))):
            write_table(dataset.location / index_file(len(indexes)), index_table(piece, parts))
            indexes[index_file(len(indexes))] = len(piece)
        return Pool(location, dataset, source.notes, scratch)

    def __len__(self) -> int:
        return len(self.dataset)

    def some_file(self) -> Location:
        """One of the files that workers will read, and not a link to nowhere."""
        if self.scratch is None:
            return self.location / Manifest.FILE
        return Location(self.dataset.piece(0).sort_by("image_size")["image_file"][-1].as_py())

    def todo(self, finished: Finished, limit: int | None = None, relocate: bool = True) -> Iterator[Todo]:
        """What is still to do among the first `limit` images. Refuses a pool that has lost what was labelled."""
        is_done = self._find_labeled(finished, relocate) if finished.notes else None
        numbers, starts = (number for number in count() if number not in finished.notes), self.dataset.starts
        for piece, (start, stop) in enumerate(pairwise(starts)):
            end = stop if limit is None else max(start, min(stop, limit))
            if is_done is None and end == stop:
                yield Todo(next(numbers), piece, stop - start, None)
                continue
            chosen = np.arange(end - start) if is_done is None else np.flatnonzero(~is_done[start:end])
            if len(chosen):
                yield Todo(next(numbers), piece, len(chosen), None if len(chosen) == stop - start else chosen)

    def unit(self, todo: Todo) -> Unit:
        table = self.dataset.piece(todo.piece)
        rows = index_rows(table if todo.chosen is None else table.take(todo.chosen), list(self._parts.values()))
        names = {theirs: ours for ours, theirs in self._parts.items()}
        return Unit(todo.number, absolute(rows, self.dataset.location, names))

    @property
    def _parts(self) -> dict[str, str]:
        """The parts that labels borrow from the pool, and what it calls them."""
        kind = self.dataset.manifest.kind
        return {part: part for part in kind.inputs} | ({"truth": kind.target} if self.has_truth else {})

    def _find_labeled(self, finished: Finished, relocate: bool) -> np.ndarray:
        """Which rows need no work. Labels whose images have moved are pointed to their new place."""
        hashes, stamps = [], []
        for table in self.dataset.tables(["name", "stamp"]):
            hashes.append(name_hashes(table["name"].to_pylist()))
            stamps.append(table["stamp"].to_numpy().copy())
        lookup = HashLookup(np.concatenate(hashes))
        is_done = np.isin(np.concatenate(stamps), np.array(finished.skipped_stamps, np.uint64))

        def positions_of(number: int) -> np.ndarray:
            marker = stored = read_table(finished.root / index_file(number))
            labeled = index_rows(marker, list(self._parts))
            positions = lookup.rows(name_hashes(row.name for row in labeled))
            here = dict(self.dataset.rows(positions[positions >= 0].tolist(), list(self._parts.values())))
            for part in self._parts:
                spans = [
                    self._same(part, row, here.get(at)) for row, at in zip(labeled, positions.tolist(), strict=True)
                ]
                if changed := [row.name for row, span in zip(labeled, spans, strict=True) if span is None]:
                    raise UserError(
                        f"{finished.root} was made from {'true labels' if part == 'truth' else 'images'} that "
                        f"{self.location} lacks or that have changed, such as {listed(changed[:5])}. "
                        "Give the same pool, which may have grown, or name a new output."
                    )
                for name, values in zip(span_columns([part])[:2], zip(*spans, strict=True), strict=False):  # type: ignore
                    marker = marker.set_column(marker.column_names.index(name), name, pa.array(values))
            if relocate and marker != stored:
                write_table(finished.root / index_file(number), marker, notes_of(marker))
            return positions

        for positions in map_ahead(positions_of, finished.notes, finished.root.threads // 8):
            is_done[positions] = True
        return is_done

    def _same(self, part: str, labeled: Row, here: Row | None) -> Span | None:
        """Where the pool has this part of the labelled sample now, or None if it does not."""
        if here is None:
            return None
        span, known = here.spans[self._parts[part]], labeled.spans[part].checksum
        file = locate(self.dataset.location, span.file)
        found = span.checksum
        if found is None:  # a loose file's new time or place says nothing yet, so then its bytes decide
            found = known if here.stamp == labeled.stamp else checksum(file.read_range(span.offset, span.size))
        return Span(file.url, span.offset, span.size, known) if found == known else None


def _loose_row(entry: Entry) -> Row:
    spans = {"image": _loose_span(entry.image)} | ({"after": _loose_span(entry.after)} if entry.after else {})
    return Row("", entry.name, 0, 0, entry.stamp(), spans)


def _loose_span(file: File) -> Span:
    if not file.has_byte_range:
        raise UserError(f"{file.url} is compressed, so workers cannot share it. Run `labelmill pack` on it first.")
    if file.size > MAX_BYTES:
        raise UserError(f"{file} is larger than {MAX_BYTES:,} bytes. Move it away, or cut it into tiles.")
    return Span(file.url, file.offset, file.size, None)
