"""The index of a data set: one row for each sample, saying where each of its parts lies."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import xxhash

from .location import Location
from .shards import Span, read_spans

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
    spans: dict[str, Span]  # by part: image, mask, confidence


class Sample(NamedTuple):
    row: Row
    parts: dict[str, bytes]


def index_table(rows: Sequence[Row], parts: Sequence[str]) -> pa.Table:
    columns = {name: pa.array([row[i] for row in rows], kind) for i, (name, kind) in enumerate(_SAMPLE_COLUMNS.items())}
    for part in parts:
        spans = [row.spans[part] for row in rows]
        for i, (field, kind) in enumerate(_SPAN_COLUMNS.items()):
            columns[f"{part}_{field}"] = pa.array([span[i] for span in spans], kind)
    return pa.table(columns)


def index_rows(table: pa.Table, parts: Sequence[str]) -> list[Row]:
    columns = table.to_pydict()
    spans = [map(Span, *(columns[f"{part}_{field}"] for field in _SPAN_COLUMNS)) for part in parts]
    by_part = (dict(zip(parts, sample, strict=True)) for sample in zip(*spans, strict=True))
    return list(map(Row, *(columns[name] for name in _SAMPLE_COLUMNS), by_part))


def fingerprint(table: pa.Table, earlier: str = "") -> str:
    """A digest of the samples' contents and order. It does not depend on where they lie."""
    digest = xxhash.xxh3_64(earlier.encode())
    for name in table.column_names:
        if name.endswith("_checksum"):
            digest.update(table[name].to_numpy().tobytes())
    return digest.hexdigest()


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
