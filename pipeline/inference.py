"""Running a network over samples, each exactly once, while threads read, decode and finish the others."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any, TypeVar

import numpy as np

from ..storage.ahead import held_back
from ..storage.dataset import Dataset
from ..storage.errors import BadImageError
from ..storage.images import decode_image
from ..storage.index import Sample
from .tasks import Predictor, Task

R = TypeVar("R")
WAITING_PIXELS = 64 << 20  # images that wait for others of their size hold at most this many
Decoded = tuple[Sample, np.ndarray | BadImageError]


def predict_all(
    predictor: Predictor, samples: Iterator[Sample], finish: Callable[[Any, Sample], R], threads: int
) -> Iterator[tuple[Sample, R | BadImageError]]:
    """Each sample with `finish(prediction, sample)`, or with the reason why it is no image, in no set order."""
    ahead = 2 * predictor.batch
    with ThreadPoolExecutor(1, "read") as reader, ThreadPoolExecutor(threads, "codec") as codecs:

        def read_next() -> Future[Decoded] | None:
            sample = next(samples, None)
            return codecs.submit(_decode, sample) if sample else None

        def predicted() -> Iterator[tuple[Sample, Future[R] | BadImageError]]:
            reads = (read.result() for read in held_back((reader.submit(read_next) for _ in count()), ahead))
            for batch in _by_size((d.result() for d in takewhile(bool, reads) if d), predictor.batch):
                if isinstance(batch[0][1], BadImageError):
                    yield batch[0][0], batch[0][1]
                    continue
                predictions = predictor([image for _, image in batch])  # type: ignore
                for (sample, _), prediction in zip(batch, predictions, strict=True):
                    yield sample, codecs.submit(finish, prediction, sample)

        for sample, outcome in held_back(predicted(), ahead):
            yield sample, outcome.result() if isinstance(outcome, Future) else outcome


def _decode(sample: Sample) -> Decoded:
    try:
        image = decode_image(sample.parts["image"])
    except BadImageError as error:
        return sample, error
    return sample._replace(row=sample.row._replace(width=image.width, height=image.height)), np.asarray(image)


def _by_size(decoded: Iterable[Decoded], batch: int) -> Iterator[list[Decoded]]:
    """Batches of images of one size. A sample that did not decode goes by itself."""
    buckets: dict[tuple[int, ...], list[Decoded]] = {}
    for sample, image in decoded:
        if isinstance(image, BadImageError):
            yield [(sample, image)]
            continue
        buckets.setdefault(image.shape, []).append((sample, image))
        if len(buckets[image.shape]) == batch:
            yield buckets.pop(image.shape)
        while sum(shape[0] * shape[1] * len(bucket) for shape, bucket in buckets.items()) > WAITING_PIXELS:
            yield buckets.pop(next(iter(buckets)))
    yield from buckets.values()


@dataclass
class Tally:
    """The outcome of evaluating some images. Those of different workers add up."""

    total: Any = 0
    images: int = 0
    skipped: dict[str, str] = field(default_factory=dict)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.total + other.total, self.images + other.images, self.skipped | other.skipped)


def evaluate(
    task: Task, predictor: Predictor, dataset: Dataset, rows: range, classes: list[str], threads: int
) -> Tally:
    tally = Tally()
    samples = dataset.scan(dataset.manifest.parts[:2], rows.start, rows.stop)
    for sample, outcome in predict_all(predictor, samples, lambda p, s: task.tally(p, s, classes), threads):
        if isinstance(outcome, BadImageError):
            tally.skipped[sample.row.name] = str(outcome)
        else:
            tally.total, tally.images = tally.total + outcome, tally.images + 1
    return tally
