"""Running a network over samples, each exactly once, while threads read, decode and finish the others."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ..storage.ahead import held_back, in_background, map_ahead
from ..storage.errors import BadImageError
from ..storage.images import decode_pixels
from ..storage.index import Sample
from ..storage.statistics import Statistics, named
from .tasks import Predictor, Task

R = TypeVar("R")
WAITING_BYTES = 192 << 20  # the most that images hold while they wait for others of their size
CHUNK_BYTES = 64 << 10
CHUNK_PIXELS = 1 << 18
Decoded = tuple[Sample, np.ndarray]


def predict_all(
    predictor: Predictor, samples: Iterator[Sample], finish: Callable[[Any, Sample], R], threads: int
) -> Iterator[tuple[Sample, R | BadImageError]]:
    """Each sample with `finish(prediction, sample)`, or with the reason why it is no image, in no set order."""
    bad: list[tuple[Sample, BadImageError]] = []

    def images() -> Iterator[Decoded]:
        for chunk in map_ahead(lambda some: list(map(_decode, some)), in_background(_chunks(samples)), threads):
            for sample, image in chunk:
                if isinstance(image, BadImageError):
                    bad.append((sample, image))
                else:
                    yield sample, image

    def predicted() -> Iterator[list[tuple[Sample, Any]]]:
        # One batch is held back, so that a GPU has the next to work on while this one's results are collected.
        started = ((batch, predictor([image for _, image in batch])) for batch in _by_size(images(), predictor))
        for batch, predictions in held_back(started, 1):
            outcomes = list(zip((sample for sample, _ in batch), predictions, strict=True))
            each = max(1, CHUNK_PIXELS // batch[0][1][..., 0].size)
            yield from (outcomes[start : start + each] for start in range(0, len(outcomes), each))

    def finished(outcomes: list[tuple[Sample, Any]]) -> list[tuple[Sample, R]]:
        return [(sample, finish(prediction, sample)) for sample, prediction in outcomes]

    for results in map_ahead(finished, predicted(), threads):
        yield from results
    yield from bad


def _chunks(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    """Small images go to a thread in groups: handing each one over would cost more than decoding it."""
    chunk, size = [], 0
    for sample in samples:
        chunk.append(sample)
        if (size := size + len(sample.parts["image"])) >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _decode(sample: Sample) -> tuple[Sample, np.ndarray | BadImageError]:
    try:
        image = decode_pixels(sample.parts["image"])
    except BadImageError as error:
        return sample, error
    return sample._replace(row=sample.row._replace(width=image.shape[1], height=image.shape[0])), image


def _by_size(decoded: Iterable[Decoded], predictor: Predictor) -> Iterator[list[Decoded]]:
    """Batches of images of one size."""
    buckets: dict[tuple[int, ...], list[Decoded]] = {}
    waiting = 0
    for sample, image in decoded:
        bucket = buckets.setdefault(image.shape, [])
        bucket.append((sample, image))
        waiting += image.size
        is_full = len(bucket) >= predictor.batch_size(*image.shape[:2])
        while is_full or waiting > WAITING_BYTES:
            batch, is_full = buckets.pop(image.shape if is_full else next(iter(buckets))), False
            waiting -= len(batch) * batch[0][1].size
            yield batch
    yield from buckets.values()


@dataclass
class Tally:
    """The outcome of evaluating some images. Those of different workers add up."""

    total: Any = 0
    images: int = 0
    skipped: dict[str, str] = field(default_factory=dict)
    statistics: list[Statistics] = field(default_factory=list)  # of each image, where they were asked for

    def __add__(self, other: "Tally") -> "Tally":
        skipped, statistics = self.skipped | other.skipped, self.statistics + other.statistics
        return Tally(self.total + other.total, self.images + other.images, skipped, statistics)


def evaluate(
    task: Task,
    predictor: Predictor,
    samples: Iterator[Sample],
    classes: list[str],
    threads: int,
    describes: bool = False,
) -> Tally:
    def finish(prediction: Any, sample: Sample) -> tuple[Any, Statistics]:
        statistics = task.statistics(prediction, sample.parts["mask"], classes) if describes else {}
        return task.tally(prediction, sample, classes), named(statistics, sample.row.key, sample.row.name)

    tally = Tally()
    for sample, outcome in predict_all(predictor, samples, finish, threads):
        if isinstance(outcome, BadImageError):
            tally.skipped[sample.row.name] = str(outcome)
        else:
            tally.total, tally.images = tally.total + outcome[0], tally.images + 1
            tally.statistics += [outcome[1]] if describes else []
    return tally
