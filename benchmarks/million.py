"""`stats`, `select` and `report` on synthetic labels of a million images, with five classes in each."""

import sys
import tempfile

import numpy as np
import pyarrow as pa
from labelmill.storage.documents import write_table
from labelmill.storage.index import Row, index_file, index_table, summary
from labelmill.storage.labels import LabelsRecord, statistics_file
from labelmill.storage.location import Location
from labelmill.storage.references import Reference
from labelmill.storage.shards import Span
from measuring import LABELMILL, measure

SHARD, PER_IMAGE, CLASSES = 1000, 5, [f"class {number}" for number in range(81)]
rng = np.random.default_rng(0)
COUNTS = rng.poisson(np.geomspace(5, 5000, 100), (SHARD * PER_IMAGE, 100)).astype(np.int32)
TOPICS = rng.normal(size=(2000, 384 + 144)).astype(np.float32)


def lists(block: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(block.ravel(), block.shape[1])


def shard_tables(number: int) -> dict[str, pa.Table]:
    keys = np.array([f"{number:06d}_{row:06d}" for row in range(SHARD)])
    names, by_class = ({"key": own, "name": own} for own in (keys, keys.repeat(PER_IMAGE)))
    by_class["class_id"] = ((rng.integers(81, size=(SHARD, 1)) + np.arange(PER_IMAGE)) % 81).astype(np.int16).ravel()
    vectors = TOPICS[rng.integers(len(TOPICS), size=SHARD)] + rng.standard_normal((SHARD, 384 + 144), np.float32)
    units = ((x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float16) for x in np.hsplit(vectors, [384]))

    def means(counts: np.ndarray) -> dict[str, object]:
        values = {name: rng.uniform(0.7, 1, len(counts)).astype(np.float32) for name in ("confidence", "entropy")}
        return {"count": counts.sum(1), **values, "histogram": lists(counts)}

    return {
        "images": pa.table(names | means(COUNTS.reshape(SHARD, PER_IMAGE, 100).sum(1, dtype=np.int32))),
        "classes": pa.table(by_class | means(COUNTS)),
        "embeddings": pa.table(names | dict(zip(("embedding", "thumbnail"), map(lists, units), strict=True))),
        "truth": pa.table(by_class | {"judged": lists(COUNTS), "correct": lists(COUNTS * 9 // 10)}),
    }


def write_labels(root: Location, shards: int) -> None:
    fields = {"model": "/none", "model_digest": "0", "task": "segmentation", "pool": "/none", "classes": CLASSES}
    job = LabelsRecord(**fields, parts=["image", "mask"], config={}, defining={}, views={}, pool_images=shards * SHARD)
    job.save(root)
    known = shard_tables(shards)
    Reference({}, known | {"labeled_embeddings": known["embeddings"][:256]}).save(root, "0")
    spans = dict.fromkeys(job.parts, Span("none.tar", 0, 1, 0))
    for number in range(shards):
        tables = shard_tables(number)
        for kind in job.kinds:
            write_table(root / statistics_file(kind, number), tables[kind])
        rows = [Row(key, key, 640, 480, 0, spans) for key in tables["images"]["key"].to_pylist()]
        notes = summary(rows) | {"inputs": job.inputs, "files": {}, "skipped": {}, "counts": []}
        write_table(root / index_file(number), index_table(rows, job.parts), notes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_labels(Location(labels := f"{scratch}/labels"), int(sys.argv[1]) if sys.argv[1:] else 1000)
        best = ["select", f"{scratch}/best", "--by=balanced", "--share=0.1"]
        for name, *options in [["stats"], ["stats", "--similar"], best, ["report"]]:
            run = measure(*LABELMILL, name, labels, *options, "--json")
            print(
                name,
                *options[-1:],
                f"{run.seconds:.1f} s, peak {run.driver_mb:.0f} MB",
                run.result.get("bytes", ""),
                flush=True,
            )
