"""`ours.py WORK JOB`: Labelmill's side of `versus_peer.py`, on the default path."""

import json
import shutil
import sys
import time
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from labelmill import jobs


def train(job: dict[str, Any]) -> dict[str, float]:
    """At threshold 0 every pixel is trained on, which is the most that a step can cost."""
    shutil.rmtree("run", ignore_errors=True)
    settings = {name: job[name] for name in ("encoder", "crop", "batch")} | {
        "burn_in": 0,
        "threshold": 0,
        "log_every": 1,
    }
    jobs.train(labeled="set", unlabeled="set", out="run", steps=job["steps"] + 1, workers=1, settings=settings)
    return {"seconds": float(pq.read_table("run/metrics/train")["seconds"].to_numpy()[1:].mean())}


def label(job: dict[str, Any]) -> dict[str, float]:
    """From the tars to masks, confidence maps and statistics, with the model loaded and warm."""
    from labelmill.pipeline.workers import Labeler

    shutil.rmtree("labels", ignore_errors=True)
    seconds, call = [], Labeler.__call__

    def timed(self: Labeler, unit: Any) -> Any:
        call(self, unit._replace(rows=unit.rows[:1]))
        began, result = time.monotonic(), call(self, unit)
        seconds.append(time.monotonic() - began)
        return result

    Labeler.__call__ = timed
    images = jobs.label("model", "set", "labels", workers=1, limit=job["images"])["images"]
    return {"seconds": sum(seconds) / images}


def load(job: dict[str, Any]) -> dict[str, float]:
    """The strong views are made on the device, and count in the training step."""
    from labelmill.pipeline.segmentation.views import weak_view
    from labelmill.storage.dataset import Dataset, SpanIndex
    from labelmill.storage.index import read_samples

    dataset = Dataset.open("set")
    spans, began, size = SpanIndex(dataset, ["image"]), time.process_time(), 0
    for number in range(job["images"]):
        sample = next(read_samples(dataset.location, [spans[number % len(dataset)]]))
        size += sum(part.nbytes for part in weak_view(sample, job["crop"], np.random.default_rng(number)).values())
    return {"seconds": (time.process_time() - began) / job["images"], "bytes": size / job["images"]}


if __name__ == "__main__":
    print(json.dumps({"train": train, "label": label, "load": load}[sys.argv[1]](json.loads(sys.argv[2]))))
