"""The index of a data set: one row for each sample, saying where each of its parts lies. Each shard has a piece."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from .location import Location
from .shards import Span, locate, read_spans

_SAMPLE_COLUMNS = {
    "key": pa.string(),
    "name": pa.string(),
    "width": pa.int32(),
    "height": pa.int32(),
    "stamp": pa.uint64(),
}
_SPAN_COLUMNS = {"file": pa.string(), "offset": pa.int64(), "size": pa.int64(), "checksum": pa.uint64()}


class Row(NamedTuple):
    key: str  # the members' dot-free WebDataset key
    name: str  # the image's original relative name
    width: int  # upright, after any EXIF rotation
    height: int
    stamp: int  # a digest of the source files' sizes and times, which spares reading them again
    spans: dict[str, Span]  # by part: the inputs, the target, confidence and truth


class Sample(NamedTuple):
    row: Row
    parts: dict[str, bytes]


def index_file(number: int) -> str:
    return f"index/{number:06d}.parquet"


def span_columns(parts: Iterable[str]) -> list[str]:
    return [f"{part}_{field}" for part in parts for field in _SPAN_COLUMNS]


def index_table(rows: Sequence[Row], parts: Sequence[str]) -> pa.Table:
    columns = {name: pa.array([row[i] for row in rows], kind) for i, (name, kind) in enumerate(_SAMPLE_COLUMNS.items())}
    for part in parts:
        spans = [row.spans[part] for row in rows]
        for i, (field, kind) in enumerate(_SPAN_COLUMNS.items()):
            columns[f"{part}_{field}"] = pa.array([span[i] for span in spans], kind)
    return pa.table(columns)


def spans_of(table: pa.Table, part: str) -> Iterator[Span]:
    return map(Span, *(table[name].to_pylist() for name in span_columns([part])))


def index_rows(table: pa.Table, parts: Sequence[str]) -> list[Row]:
    spans = [spans_of(table, part) for part in parts]
    by_part = (dict(zip(parts, sample, strict=True)) for sample in zip(*spans, strict=True))
    return list(map(Row, *(table[name].to_pylist() for name in _SAMPLE_COLUMNS), by_part))


def absolute(rows: Sequence[Row], root: Location, parts: dict[str, str]) -> list[Row]:
    """The rows for use outside their data set, with their parts renamed."""
    urls = {file: locate(root, file).url for file in {span.file for row in rows for span in row.spans.values()}}
    return [
        row._replace(spans={parts[part]: span._replace(file=urls[span.file]) for part, span in row.spans.items()})
        for row in rows
    ]


def summary(rows: Sequence[Row]) -> dict[str, Any]:
    """What a manifest needs to know of a shard's rows. The fingerprint covers their contents, not where they lie."""
    checksums = repr([span.checksum for row in rows for span in row.spans.values()])
    sides = [side for row in rows for side in (row.width, row.height)]
    return {
        "rows": len(rows),
        "fingerprint": xxh3_64_hexdigest(checksums.encode()),
        "sides": [min(sides), max(sides)] if rows else [],
    }


def name_hashes(names: Iterable[str]) -> np.ndarray:
    """Eight bytes stand for a name wherever all of a pool's names must be held at once."""
    return np.fromiter((xxh3_64_intdigest(name.encode()) for name in names), np.uint64)


class HashLookup:
    """Finds rows by a hash: of their names, or of their contents."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._hashes, self._order = hashes, np.argsort(hashes)

    def rows(self, wanted: np.ndarray) -> np.ndarray:
        """-1 where there is no such hash."""
        rows = self._order[np.searchsorted(self._hashes, wanted, sorter=self._order) % len(self._order)]
        return np.where(self._hashes[rows] == wanted, rows, -1)


def read_samples(root: Location, rows: Sequence[Row]) -> Iterator[Sample]:
    """The rows' samples in order, in as few requests as their layout allows."""
    parts = list(rows[0].spans) if rows else []
    # Parts that share a tar are read in one pass over it; parts in other files get a pass of their own.
    passes: dict[str, list[str]] = {}
    for part in parts:
        passes.setdefault(rows[0].spans[part].file, []).append(part)
    streams = [(group, read_spans(root, [r.spans[p] for r in rows for p in group])) for group in passes.values()]
    for row in rows:
        yield Sample(row, {part: next(stream) for group, stream in streams for part in group})
