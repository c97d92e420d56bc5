"""The tables of statistics on predictions. Labels have them for each shard, and a run for its validation set."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .compute import pc
from .index import Row

BINS = 100  # of confidence, 1% each, so that any threshold in whole percents is exact
CENTRES = (np.arange(BINS) + 0.5) / BINS

_COUNTS = pa.list_(pa.int32(), BINS)
_NAMES = {"key": pa.string(), "name": pa.string()}
_CLASS = {"class_id": pa.int32(), "class": pa.string()}
_STATISTICS = {"count": pa.int64(), "confidence": pa.float32(), "entropy": pa.float32(), "histogram": _COUNTS}
COLUMNS = {
    "images": _NAMES | {"width": pa.int32(), "height": pa.int32()} | _STATISTICS,
    "classes": _NAMES | _CLASS | _STATISTICS,
    "embeddings": _NAMES | dict.fromkeys(("embedding", "thumbnail"), pa.list_(pa.float16())),
    "truth": _NAMES | _CLASS | {"judged": _COUNTS, "correct": _COUNTS},  # where the images have true labels
}

Statistics = dict[str, list[dict[str, Any]]]  # rows by kind of table


class Record(NamedTuple):
    """What is stored for one image."""

    members: dict[str, bytes]  # by part
    statistics: Statistics


def named(statistics: Statistics, image: Row) -> Statistics:
    own = {"key": image.key, "name": image.name, "width": image.width, "height": image.height}
    return {kind: [own | row for row in rows] for kind, rows in statistics.items()}


def statistics_table(kind: str, images: Sequence[Statistics]) -> pa.Table:
    rows, columns = [row for image in images for row in image.get(kind, ())], {}
    for name, form in COLUMNS[kind].items():
        values = [row[name] for row in rows]
        if pa.types.is_nested(form):
            block = np.array(values, form.value_type.to_pandas_dtype())
            columns[name] = pa.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1] if rows else BINS)
        else:
            columns[name] = pa.array(values, form)
    return pa.table(columns)


def first_kept(threshold: float) -> int:
    """The lowest bin whose confidence reaches a threshold."""
    return math.ceil(threshold * BINS - 1e-6)


def bin_of(confidence: float) -> int:
    return min(BINS - 1, int(confidence * BINS + 1e-6))


def matrix(table: pa.Table, column: str) -> np.ndarray:
    """A column of lists, as (rows, length)."""
    lists: Any = table[column]
    return pc.list_flatten(lists).to_numpy().reshape(len(table), lists.type.list_size)


def image_numbers(table: pa.Table, images: pa.Table) -> np.ndarray:
    """For each row of a table by class, the row of its image in `images`."""
    return pc.index_in(table["key"], images["key"].combine_chunks()).to_numpy()
