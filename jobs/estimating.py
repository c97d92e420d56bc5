"""`label --dry-run`: what a job would take, from labelling a sample on one worker."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..storage.pools import Pool, Todo, Unit
from ..storage.shards import merged
from .console import Result
from .dispatch import run_units
from .work import Work

SAMPLED_SHARDS = 8
SAMPLED_IMAGES = 64
FILES_PER_SHARD = 5  # a tar, three tables and a piece of the index
OTHER_REQUESTS = 3  # for a shard: the pool's piece of index is read, and its own is cleared and read
UPLOAD_PART = 16 << 20


def estimate(work: Work[Todo], pool: Pool, workers: int | None) -> Result:
    images = sum(todo.images for todo in work.units)
    result = {"dry_run": True, "images": images, "shards": len(work.units)}
    if not images:
        return result | {"hours": 0.0, "read_bytes": 0, "write_bytes": 0, "requests": 0}
    units = [pool.unit(work.units[n]) for n in _spread(len(work.units), SAMPLED_SHARDS)]
    rows = [row for unit in units for row in unit.rows]
    sample = Unit(0, [rows[n] for n in _spread(len(rows), SAMPLED_IMAGES)])
    trial = Work("Sampling", partial(_trial, work.make), [sample], lambda unit: len(unit.rows), work.files)
    ((_, (seconds_each, bytes_each, device)),) = run_units(replace(trial, network=work.network), 1)

    spans = [[row.spans["image"] for row in unit.rows] for unit in units]
    reads = images / len(rows) * sum(len(list(merged(own))) for own in spans)
    parts = math.ceil(bytes_each * images / len(work.units) / UPLOAD_PART)
    uploads = len(work.units) * (FILES_PER_SHARD + (parts + 1 if parts > 1 else 0))
    workers = min(workers or 1, len(work.units))
    return result | {
        "sampled_images": len(sample.rows),
        "device": device,
        "workers": workers,
        "images_per_second": workers / seconds_each,
        "worker_hours": images * seconds_each / 3600,
        "hours": images * seconds_each / 3600 / workers,
        "read_bytes": round(images / len(rows) * sum(span.size for own in spans for span in own)),
        "write_bytes": round(images * bytes_each),
        "requests": round(reads) + uploads + OTHER_REQUESTS * len(work.units),
    }


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _trial(make: Any) -> Any:
    return make().trial
