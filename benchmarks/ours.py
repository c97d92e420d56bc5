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
    """The published recipe, as the peer runs it. At threshold 0 every pixel is trained on."""
    shutil.rmtree("run", ignore_errors=True)
    settings = {name: job[name] for name in ("encoder", "crop", "batch")} | {
        "compile": job["compile"],
        "threshold": 0,
        "log_every": 1,
    }
    options = {"labeled": "set", "unlabeled": "set", "out": "run", "workers": 1, "settings": settings}
    jobs.train("unimatch-v2-coco", **options, steps=job["steps"] + 1)
    seconds, waited = (pq.read_table("run/metrics/train")[name].to_numpy()[1:] for name in ("seconds", "data_seconds"))
    return {"seconds": float(seconds.mean()), "percent waiting for data": float(100 * waited.sum() / seconds.sum())}


def label(job: dict[str, Any]) -> dict[str, float]:
    """From the tars to masks, confidence maps and statistics, with the model loaded and warm."""
    from labelmill.pipeline.workers import Labeler

    shutil.rmtree("labels", ignore_errors=True)
    seconds, call = [], Labeler.__call__

    def timed(self: Labeler, unit: Any) -> Any:
        call(self, unit._replace(rows=unit.rows[: 16 if self._worker.is_gpu else 1]))
        began, result = time.monotonic(), call(self, unit)
        seconds.append(time.monotonic() - began)
        return result

    Labeler.__call__ = timed
    settings = {"compile": job["compile"]}
    images = jobs.label("model", "set", "labels", workers=1, limit=job["images"], settings=settings)["images"]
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


def limit(job: dict[str, Any], sizes: list[tuple[int, int]], passes: int) -> dict[str, float]:
    """The network's arithmetic, at the best rate that a large linear layer reaches here in the default precision."""
    import torch
    from labelmill.models.segmenter import Segmenter
    from labelmill.models.weights import ModelCard
    from labelmill.pipeline.hardware import DTYPES, Worker
    from torch.utils.flop_counter import FlopCounterMode

    with torch.no_grad(), torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        network = Segmenter(ModelCard("segmentation", job["encoder"], ["c"] * job["classes"], job["crop"]))
        network.encoder.initialise()
        for size in set(sizes):
            network(torch.zeros(1, 3, *(14 * int(side / 14 + 0.5) for side in size)))
    gflop, worker = passes * counter.get_total_flops() / len(set(sizes)) / 1e9, Worker.alone(None)
    side, times = 8192 if worker.is_gpu else 2048, []
    matrix = torch.randn(side, side, device=worker.device, dtype=DTYPES[worker.precision(None)])
    for _ in range(20):
        began = time.monotonic()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()
        times.append(time.monotonic() - began)
    return {"gflop": gflop, "seconds": gflop / (2 * side**3 / 1e9) * min(times)}


def train_limit(job: dict[str, Any]) -> dict[str, float]:
    """For each slot: the teacher's pass, and three of the student, each with a gradient that costs two more."""
    return limit(job, [(job["crop"], job["crop"])], 10 * job["batch"])


def label_limit(job: dict[str, Any]) -> dict[str, float]:
    rows = pq.read_table("set/index").to_pylist()[: job["images"]]
    return limit(job, [(row["height"], row["width"]) for row in rows], 1)


if __name__ == "__main__":
    result = globals()[sys.argv[1]](json.loads(sys.argv[2]))
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        result["GPU MB"] = torch.cuda.max_memory_allocated() / 2**20
    print(json.dumps(result))
