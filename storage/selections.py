"""A selection: a data set that is only an index over the tars of another."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from .dataset import Dataset, Manifest
from .documents import Document, require_empty, require_same, write_table
from .index import Row, index_file, index_table, span_columns, summary
from .location import Location
from .shards import default_shard_size, locate

RANKING = "ranking.parquet"  # that `select` adds: the names and scores, best first


class Selection(Document):
    """Written first, so that a selection that was cut short can be told from other files."""

    FILE = "selection.json"
    FORMAT = "labelmill-selection"

    source: str
    digest: str  # of the source's contents and the chosen rows
    criteria: dict[str, Any]


def write_selection(
    source: Dataset,
    chosen: np.ndarray,
    root: Location,
    parts: Sequence[str],
    criteria: dict[str, Any],
    pixels: dict[int, int] | None = None,
) -> Dataset:
    """The rows `chosen` in the source's order, which is the fastest to read. `pixels` counts their masks' classes.

    With the part `truth` in place of `mask`, the true masks become the selection's own.
    """
    chosen, theirs = np.sort(chosen).astype(np.int64), source.manifest
    digest = xxh3_64_hexdigest(repr((theirs.fingerprint, list(parts))).encode() + chosen.tobytes())
    if saved := Selection.find(root):
        require_same(root, saved.criteria | {"the choice": saved.digest}, criteria | {"the choice": digest})
    else:
        require_empty(root, "selection")
    Selection(source=source.location.url, digest=digest, criteria=criteria).save(root)

    names = ["mask" if part == "truth" else part for part in parts]
    manifest = Manifest(task=theirs.task, parts=names, generation=1, pixels=pixels or {})
    if len(parts) > 1:
        manifest.classes, manifest.model = theirs.classes, None if "truth" in parts else theirs.model
    columns = dict(zip(span_columns(parts), span_columns(names), strict=True))
    rows = (row for _, row in source.rows(chosen.tolist(), parts))
    while piece := list(islice(rows, default_shard_size(len(chosen)))):
        files = {span.file for row in piece for span in row.spans.values()}
        urls = {file: locate(source.location, file).url for file in files}
        sizes = {urls[file]: theirs.shards[file] for file in sorted(files) if file in theirs.shards}
        notes = summary(piece) | {"files": sizes, "pixels": []}
        table = index_table([_relocated(row, urls) for row in piece], parts).rename_columns(columns)
        write_table(root / index_file(manifest.next_shard), table, notes)
        manifest.add_shard(manifest.next_shard, notes)
    manifest.save(root)
    return Dataset(root, manifest)


def _relocated(row: Row, urls: dict[str, str]) -> Row:
    return row._replace(spans={part: span._replace(file=urls[span.file]) for part, span in row.spans.items()})
