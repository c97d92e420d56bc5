"""Sampling from, and scheduling, a synthetic index of 100 million images. No image exists; the index is on disk."""

import os
import resource
import tempfile
import time

from labelmill.pipeline.sampling import Stream
from labelmill.storage.dataset import Dataset, Manifest, SpanIndex
from labelmill.storage.documents import write_table
from labelmill.storage.index import Row, index_file, index_table
from labelmill.storage.labels import Finished, LabelsRecord
from labelmill.storage.location import Location
from labelmill.storage.pools import Pool
from labelmill.storage.shards import Span, checksum, shard_file

SHARDS, SHARD_IMAGES, DISTINCT = 100_000, 1000, 100


def write_index(root: Location) -> None:
    """Each piece is a hard link to one of a hundred, so that the index takes little disk and as long to read."""
    manifest = Manifest(generation=1, task="segmentation", parts=["image"], images=SHARDS * SHARD_IMAGES)
    for number in range(SHARDS):
        if number < DISTINCT:
            keys = [f"{number:06d}_{n:06d}" for n in range(SHARD_IMAGES)]
            spans = [
                Span(shard_file(number), 150_528 * n, 150_000, checksum(key.encode())) for n, key in enumerate(keys)
            ]
            rows = [
                Row(k, f"photos/{k}.jpg", 640, 480, s.checksum // 3, {"image": s})
                for k, s in zip(keys, spans, strict=True)
            ]
            write_table(root / index_file(number), index_table(rows, ["image"]))
        else:
            os.link((root / index_file(number % DISTINCT)).url, (root / index_file(number)).url)
        manifest.indexes[index_file(number)] = SHARD_IMAGES
        manifest.shards[shard_file(number)] = 150_528 * SHARD_IMAGES
    manifest.save(root)


def report(title: str, began: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{title}: {time.monotonic() - began:.2f} s; peak so far {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_index(root := Location(scratch))
        began, pool = time.monotonic(), Pool.open(root)
        todo = list(pool.todo(Finished(root, LabelsRecord.model_construct(), {})))
        report(f"schedule {sum(unit.images for unit in todo):,} images in {len(todo):,} shards", began)
        began = time.monotonic()
        assert all(len(pool.unit(unit).rows) == SHARD_IMAGES for unit in todo[::100])
        report("hand out 1,000 shards", began)

        began, spans = time.monotonic(), SpanIndex(Dataset.open(root), ["image"])
        report("load a training worker's index", began)
        began, stream = time.monotonic(), Stream([len(pool)], None, (0,))
        assert all(spans[stream[position][1]].spans for position in range(10**9, 10**9 + 100_000))
        report("draw 100,000 samples", began)
