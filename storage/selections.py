"""A selection: a data set that is only an index over the tars of another."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from .dataset import Dataset, Manifest
from .documents import Document, require_empty, require_same, write_table
from .index import absolute, index_file, index_table, summary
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
    counts: dict[int, int] | None = None,
) -> Dataset:
    """The rows `chosen` in the source's order, which is the fastest to read. `counts` is their labels' by class.

    With the part `truth` in place of the target, the true labels become the selection's own.
    """
    chosen, theirs = np.sort(chosen).astype(np.int64), source.manifest
    digest = xxh3_64_hexdigest(repr((theirs.fingerprint, list(parts))).encode() + chosen.tobytes())
    if saved := Selection.find(root):
        require_same(root, saved.criteria | {"the choice": saved.digest}, criteria | {"the choice": digest})
    else:
        require_empty(root, "selection")
    Selection(source=source.location.url, digest=digest, criteria=criteria).save(root)

    names = [theirs.kind.target if part == "truth" else part for part in parts]
    manifest = Manifest(task=theirs.task, parts=names, generation=1, counts=counts or {})
    if theirs.kind.target in names:
        manifest.classes, manifest.model = theirs.classes, None if "truth" in parts else theirs.model
    rows = (row for _, row in source.rows(chosen.tolist(), parts))
    while piece := list(islice(rows, default_shard_size(len(chosen)))):
        files = {span.file for row in piece for span in row.spans.values()} & theirs.shards.keys()
        sizes = {locate(source.location, file).url: theirs.shards[file] for file in sorted(files)}
        notes = summary(piece) | {"files": sizes, "counts": []}
        table = index_table(absolute(piece, source.location, dict(zip(parts, names, strict=True))), names)
        write_table(root / index_file(manifest.next_shard), table, notes)
        manifest.add_shard(manifest.next_shard, notes)
    manifest.save(root)
    return Dataset(root, manifest)
