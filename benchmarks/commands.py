"""Every command on every task, beside its floor: the least work on the same bytes, or decoding and the bare network."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip
from labelmill import jobs
from labelmill.pipeline.config import Config
from labelmill.pipeline.hardware import Worker
from labelmill.pipeline.model_files import ModelFile
from labelmill.pipeline.workers import load_predictor
from labelmill.storage.ahead import map_ahead
from labelmill.storage.dataset import Dataset
from labelmill.storage.images import decode_plane
from labelmill.storage.location import Location
from labelmill.storage.pictures import pixels_of
from labelmill.storage.tasks import KINDS
from measuring import LABELMILL, measure
from sources import write_source
from xxhash import xxh3_64_intdigest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import servers

TINY = {"encoder": "tiny-untrained", "crop": 56, "rois": 16, "probe": False}
EAGER = {"compile": False}


def timed(function: Callable[[], object]) -> float:
    began = time.monotonic()
    function()
    return time.monotonic() - began


def each_file(folder: Location, work: Callable[[str, bytes], object]) -> None:
    list(map_ahead(lambda file: work(file.name, (folder / file.name).read()), folder.walk(), folder.threads))


def unpacked(name: str, data: bytes) -> bytes:
    """What must be decoded to check or to cut it."""
    if name.endswith(".png"):
        decode_plane(data).histogram()
    elif name.endswith(".xml"):
        ElementTree.fromstring(data)
    return igzip.decompress(data) if name.endswith(".gz") else data


def least_pack(folder: Location, file: Location) -> None:
    with file.writing() as path, path.open("wb") as sink:
        each_file(folder, lambda name, data: sink.write(unpacked(name, data)))


def least_export(labels: Location, out: Location) -> None:
    """Read the labels, and write as many files of the same sizes. Volumes are decoded and compressed."""
    dataset = Dataset.open(labels)
    for sample in dataset.scan([target := dataset.manifest.kind.target]):
        if dataset.manifest.kind.has_volumes:
            igzip.compress(decode_plane(sample.parts[target]).tobytes(), 1)
    each_file(out, lambda name, data: (out.parent / "again" / name).write(data))


def bare_network(run: Location, dataset: Dataset) -> float:
    """The seconds to decode as many images from memory and predict on them, with nothing stored."""
    predictor = load_predictor(ModelFile.open(run), Config(**EAGER), Worker.alone(None))
    parts = next(dataset.scan(dataset.manifest.kind.inputs)).parts
    count = predictor.batch_size(*predictor.prepare(pixels_of(parts)).shape[:2])

    def batch() -> None:
        list(predictor([predictor.prepare(pixels_of(parts)) for _ in range(count)]))

    return sorted(timed(batch) for _ in range(7))[3] / count * len(dataset)


def compare(task: str, images: int, root: Location, options: argparse.Namespace) -> None:
    files, data, run, labels, out = (root / name for name in ("files", "set", "run", "labels", "out"))
    write_source(task, files, images, options.side)
    write_source(task, root / "few", 8, options.side)
    jobs.pack(root / "few", root / "labeled", task=task)
    jobs.train(labeled=root / "labeled", out=run, steps=2, workers=1, settings={} if options.real else TINY)
    tables = partial(timed, partial(each_file, labels / "stats", lambda _, own: pq.read_table(pa.BufferReader(own))))
    commands: list[tuple[str, list[Location], dict[str, Any], Callable[[], float]]] = [
        ("pack", [files, data], {"task": task}, lambda: timed(partial(least_pack, files, root / "copy"))),
        (
            "inspect",
            [data],
            {"verify": True},
            lambda: timed(partial(each_file, data, lambda _, own: xxh3_64_intdigest(own))),
        ),
        ("eval", [run, data], {"settings": EAGER}, lambda: bare_network(run, Dataset.open(data))),
        ("label", [run, data, labels], {"settings": EAGER}, lambda: bare_network(run, Dataset.open(data))),
        ("stats", [labels], {}, tables),
        ("select", [labels, root / "best"], {"by": "balanced", "share": 0.1}, tables),
        ("export", [labels, out], {}, lambda: timed(partial(least_export, labels, out))),
        ("report", [labels], {}, tables),
    ]
    for name, places, settings, floor in commands:
        if options.cli:
            flags = [
                f"--{k}" if x is True else "--set=compile=false" if k == "settings" else f"--{k}={x}"
                for k, x in settings.items()
            ]
            seconds = measure(*LABELMILL, name, *places, *flags, "--json").seconds
        else:
            seconds = timed(partial(getattr(jobs, name), *places, **settings))
        least = floor()
        print(f"{task} {images} {name}: {seconds:.2f} s, floor {least:.2f} s, {seconds / least:.1f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[320, 3200])
    parser.add_argument("--side", type=int, default=120, help="the images' height")
    parser.add_argument("--real", action="store_true", help="each task's default network, and not a tiny one")
    parser.add_argument("--cli", action="store_true", help="through the command line, and not the Python API")
    parser.add_argument("--s3", action="store_true", help="in a local S3 server")
    parser.add_argument("--tasks", nargs="+", default=list(KINDS))
    arguments = parser.parse_args()
    with ExitStack() as stack:
        place = scratch = stack.enter_context(tempfile.TemporaryDirectory())
        if arguments.s3:
            port, place = stack.enter_context(servers.s3_server(Path(scratch))), "s3://bench"
            os.environ |= servers.KEYS | {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_DEFAULT_REGION": "us-east-1",
            }
            servers.s3_client(port).create_bucket(Bucket="bench")
        for own in arguments.tasks:
            for count in arguments.images:
                compare(own, count, Location.of(f"{place}/{own}-{count}"), arguments)
