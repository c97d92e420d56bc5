"""The least that each command could take, in seconds: the same bytes moved, or decoding and the bare network."""

import time
from collections.abc import Callable
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip
from labelmill.pipeline.config import Config
from labelmill.pipeline.hardware import Worker
from labelmill.pipeline.model_files import ModelFile
from labelmill.pipeline.networks import load_predictor
from labelmill.storage.ahead import map_ahead
from labelmill.storage.dataset import Dataset
from labelmill.storage.documents import read_table
from labelmill.storage.images import decode_plane
from labelmill.storage.location import Location
from labelmill.storage.pictures import pixels_of
from xxhash import xxh3_64_intdigest


def timed(function: Callable[[], object]) -> float:
    began = time.monotonic()
    function()
    return time.monotonic() - began


def each_file(folder: Location, work: Callable[[str, bytes], object]) -> float:
    done = map_ahead(lambda file: work(file.name, (folder / file.name).read()) and None, folder.walk(), folder.threads)
    return timed(lambda: list(done))


def unpacked(name: str, data: bytes) -> bytes:
    """What must be decoded to check or to cut it."""
    if name.endswith(".png"):
        decode_plane(data).histogram()
    elif name.endswith(".xml"):
        ElementTree.fromstring(data)
    return igzip.decompress(data) if name.endswith(".gz") else data


def packing(folder: Location, file: Location) -> float:
    def copy() -> None:
        with file.writing() as path, path.open("wb") as sink:
            each_file(folder, lambda name, data: sink.write(unpacked(name, data)))

    return timed(copy)


def hashing(dataset: Location) -> float:
    return each_file(dataset, lambda _, data: xxh3_64_intdigest(data))


def reading_tables(labels: Location) -> float:
    return each_file(labels / "stats", lambda _, data: pq.read_table(pa.BufferReader(data)))


def exporting(labels: Location, out: Location) -> float:
    """Read the labels, and write as many files of the same sizes. Volumes are decoded and compressed."""
    dataset = Dataset.open(labels)

    def read() -> None:
        for sample in dataset.scan([target := dataset.manifest.kind.target]):
            if dataset.manifest.kind.has_volumes:
                igzip.compress(decode_plane(sample.parts[target]).tobytes(), 1)

    return timed(read) + each_file(out, lambda name, data: (out.parent / "again" / name).write(data))


def predicting(run: Location, images: Location) -> float:
    """Decode as many images from memory and predict on them, with nothing stored."""
    predictor = load_predictor(ModelFile.open(run), Config(compile=False), Worker.alone(None))
    dataset = Dataset.open(images)
    parts = next(dataset.scan(dataset.manifest.kind.inputs)).parts
    count = predictor.batch_size(*predictor.prepare(pixels_of(parts)).shape[:2])

    def batch() -> None:
        list(predictor([predictor.prepare(pixels_of(parts)) for _ in range(count)]))

    return sorted(timed(batch) for _ in range(7))[3] / count * len(dataset)


def training(out: Location, val: Location) -> float:
    """For each run below `out`: its steps without any wait for data, and one validation of student and teacher.

    steps.py sets a step against its arithmetic.
    """
    names, seconds = [file.name for file in out.walk()], 0
    for table in (read_table(out / name) for name in names if "metrics/train/" in name):
        seconds += sum(table["seconds"].to_numpy() - table["data_seconds"].to_numpy())
    runs = [(out / name).parent for name in names if name.endswith("run.json")]
    return seconds + 2 * len(runs) * predicting(runs[0], val)
