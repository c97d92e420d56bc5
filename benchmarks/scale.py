"""The system at size, on S3, with a tiny network and tiny images. `python benchmarks/scale.py [PART...]` runs parts."""

import io
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from labelmill import jobs
from labelmill.jobs.scenes import CLASSES, draw_scene
from labelmill.storage.ahead import map_ahead
from labelmill.storage.claims import running_job
from labelmill.storage.location import Location
from labelmill.storage.stores import resolve
from measuring import LABELMILL, Measured, measure
from PIL import Image

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))
import servers  # noqa: E402

ROOT = "s3://scale"
SIZES = (30_000, 300_000)
SIDE = 42
TINY = {"encoder": "tiny-untrained", "crop": SIDE, "batch": 8, "lr": 2e-4}


def scenes(count: int, size: tuple[int, int]) -> list[tuple[bytes, Image.Image]]:
    drawn = []
    for seed in range(count):
        (image, mask), sink = draw_scene(np.random.default_rng(seed)), io.BytesIO()
        image.resize(size).save(sink, "JPEG", quality=90)
        drawn.append((sink.getvalue(), mask.resize(size, Image.Resampling.NEAREST)))
    return drawn


def upload(prefix: str, count: int, size: tuple[int, int] = (SIDE, SIDE)) -> str:
    """Loose JPEGs, one object each."""
    images, (store, folder) = [data for data, _ in scenes(200, size)], resolve(f"{ROOT}/{prefix}")
    if next(iter(store.walk(folder)), None) is None:
        list(map_ahead(lambda n: store.create(f"{folder}/{n:07d}.jpg", images[n % 200]), range(count), 16))
    return f"{ROOT}/{prefix}"


def prepare(folder: Path) -> None:
    (folder / "images").mkdir()
    (folder / "masks").mkdir()
    for number, (data, mask) in enumerate(scenes(240, (SIDE, SIDE))[200:]):
        (folder / f"images/{number}.jpg").write_bytes(data)
        mask.save(folder / f"masks/{number}.png")
    (folder / "classes.txt").write_text("\n".join(CLASSES))
    jobs.pack(folder, f"{ROOT}/labeled")
    jobs.train(labeled=f"{ROOT}/labeled", out=f"{ROOT}/model", steps=100, settings=TINY)


def report(title: str, done: Measured, images: int) -> None:
    memory = f"driver {done.driver_mb:.0f} MB, worker {done.worker_mb:.0f} MB"
    print(f"{title}: {done.seconds:.1f} s, {1000 * done.seconds / images:.3f} ms an image; {memory}", flush=True)


def growth() -> None:
    for size in SIZES:
        source, pool = upload(f"loose/{size}/images", size), f"{ROOT}/{size}/pool"
        report(f"pack {size:,}", measure(*LABELMILL, "pack", source, pool, "--workers=2", "--json"), size)
        train(size, pool)
        labelled = measure(*LABELMILL, "label", f"{ROOT}/model", pool, f"{ROOT}/{size}/labels", "--workers=2", "--json")
        report(f"label {labelled.result['images']:,}", labelled, size)


def train(size: int, pool: str) -> None:
    """Stopped and resumed. A worker is up when it enters the training function with its modules loaded."""
    import pyarrow as pa
    from labelmill.storage.documents import read_table

    run = Location.of(f"{ROOT}/{size}/run")
    command = [*LABELMILL, "train", "--labeled", f"{ROOT}/labeled", "--unlabeled", pool, "--out", run, "--workers=2"]
    command += [
        "--json",
        "--steps=400",
        *(f"--set={key}={value}" for key, value in (TINY | {"burn_in": 0, "labeled_ratio": 1}).items()),
    ]
    first = measure(*command, stop_when=lambda: bool((job := running_job(run)) and job.done > 100))
    started = jobs.inspect(run)["start_seconds"]
    second = measure(*command)
    files = [run / "metrics/train" / file.name for file in (run / "metrics/train").files()]
    step = np.median(pa.concat_tables(map(read_table, files))["seconds"].to_numpy())
    driver, worker = max(first.driver_mb, second.driver_mb), max(first.worker_mb, second.worker_mb)
    print(
        f"train on {size:,}: {1000 * step / 16:.2f} ms an image; first step done {started:.2f} s after the workers "
        f"were up, and {second.result['start_seconds']:.2f} s on resuming; "
        f"driver {driver:.0f} MB, worker {worker:.0f} MB",
        flush=True,
    )


def latency() -> None:
    """One worker's loader, on 640x480 images at crop 518, through a proxy that delays every request by 50 ms."""
    from labelmill.pipeline.config import Config
    from labelmill.pipeline.default_recipe import Data
    from labelmill.pipeline.fitting import fitted
    from labelmill.pipeline.hardware import Worker
    from labelmill.pipeline.loader import Loader
    from labelmill.pipeline.segmentation.views import weak_view
    from labelmill.storage.dataset import Dataset

    jobs.pack(upload("loose/large/images", 3000, (640, 480)), f"{ROOT}/large/pool")
    direct = os.environ["AWS_ENDPOINT_URL"]
    with servers.Proxy(int(direct.rpartition(":")[2])) as proxy:
        proxy.latency, os.environ["AWS_ENDPOINT_URL"] = 0.05, proxy.url
        pool, labeled = (Dataset.open(f"s3a://scale/{name}") for name in ("large/pool", "labeled"))  # a new client
        os.environ["AWS_ENDPOINT_URL"] = direct
        config = Config(crop=518, batch=8, burn_in=0, steps=1000, labeled_ratio=1, rescale=2)
        config = fitted(config, Data(len(pool), 480))
        batches = Loader(labeled, [pool], config, weak_view, Worker.alone("cpu")).batches(0)
        list(itertools.islice(batches, 10))
        began = time.monotonic()
        count = sum(len(batch.unlabeled["image"]) for batch in itertools.islice(batches, 200))
        rate = count / (time.monotonic() - began)
        batches.close()
    print(f"loader at 50 ms a request: {rate:.0f} pool samples a second, and as many cached labelled ones", flush=True)


def beside_ray_data() -> None:
    pool = f"{ROOT}/{SIZES[0]}/pool"
    jobs.pack(upload(f"loose/{SIZES[0]}/images", SIZES[0]), pool)
    for turn in range(2):
        ours = measure(*LABELMILL, "label", f"{ROOT}/model", pool, f"{ROOT}/ours-{turn}", "--workers=2", "--json")
        theirs = measure(sys.executable, HERE / "ray_data.py", f"{ROOT}/model", pool, f"{ROOT}/theirs-{turn}")
        assert ours.result["images"] == theirs.result["images"]
        print(f"{SIZES[0]:,} images: actors {ours.seconds:.1f} s, Ray Data {theirs.seconds:.1f} s", flush=True)


def actors() -> None:
    jobs.pack(upload("loose/few/images", 3200), f"{ROOT}/few/pool", shard_size=50)
    rates = [
        measure(sys.executable, HERE / "stand_in.py", f"{ROOT}/model", f"{ROOT}/few/pool", f"{ROOT}/few/{n}", n).result
        for n in (1, 8)
    ]
    print(f"stand-in network: {json.dumps(rates)}; {rates[1]['per_second'] / rates[0]['per_second']:.2f}x", flush=True)


PARTS: dict[str, Callable[[], None]] = {
    "growth": growth,
    "latency": latency,
    "ray-data": beside_ray_data,
    "actors": actors,
}

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as data,
        tempfile.TemporaryDirectory() as scratch,
        servers.s3_server(data) as port,
    ):
        os.environ |= servers.KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_DEFAULT_REGION": "us-east-1"}
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        servers.s3_client(port).create_bucket(Bucket="scale")
        prepare(Path(scratch))
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
