"""Running a network over samples, each exactly once, while threads read, decode and finish the others."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ..storage.ahead import held_back, in_background, map_ahead
from ..storage.errors import BadImageError
from ..storage.index import Sample
from ..storage.pictures import pixels_of
from ..storage.statistics import Statistics, named
from .predictor import Predictor
from .tasks import Task

R = TypeVar("R")
WAITING_BYTES = 192 << 20  # the most that images hold while they wait for others of their size
CHUNK_BYTES = 64 << 10
CHUNK_IMAGES = 64
CHUNK_PIXELS = 1 << 18
Decoded = tuple[Sample, np.ndarray]


def predict_all(
    predictor: Predictor, samples: Iterator[Sample], finish: Callable[[Any, Sample], R], threads: int
) -> Iterator[tuple[Sample, R | BadImageError]]:
    """Each sample with `finish(prediction, sample)`, or with the reason why it is no image, in no set order."""
    bad: list[tuple[Sample, BadImageError]] = []

    def decoded(chunk: list[Sample]) -> list[tuple[Sample, np.ndarray | BadImageError]]:
        return [_decode(sample, predictor) for sample in chunk]

    def images() -> Iterator[Decoded]:
        for chunk in map_ahead(decoded, in_background(_chunks(samples)), threads):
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
        return [(s, finish(predictor.restore(own, s.row.width, s.row.height), s)) for s, own in outcomes]

    for results in map_ahead(finished, predicted(), threads):
        yield from results
    yield from bad


def _chunks(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    """Small images go to a thread in groups: handing each one over would cost more than decoding it."""
    chunk, size = [], 0
    for sample in samples:
        chunk.append(sample)
        if (size := size + len(sample.parts["image"])) >= CHUNK_BYTES or len(chunk) == CHUNK_IMAGES:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _decode(sample: Sample, predictor: Predictor) -> tuple[Sample, np.ndarray | BadImageError]:
    try:
        image = pixels_of(sample.parts)
    except BadImageError as error:
        return sample, error
    return sample._replace(row=sample.row._replace(width=image.shape[1], height=image.shape[0])), predictor.prepare(
        image
    )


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

    total: Any = None
    images: int = 0
    skipped: dict[str, str] = field(default_factory=dict)
    statistics: list[Statistics] = field(default_factory=list)  # of each image, where they were asked for

    def __iadd__(self, other: "Tally") -> "Tally":
        if self.total is None:
            self.total = other.total
        elif other.total is not None:
            self.total += other.total
        self.images += other.images
        self.skipped |= other.skipped
        self.statistics += other.statistics
        return self


def evaluate(
    task: Task,
    predictor: Predictor,
    samples: Iterator[Sample],
    classes: list[str],
    threads: int,
    describes: str | None = None,
) -> Tally:
    """With `describes`, the part that holds the truth, each image's statistics are kept too."""

    def finish(prediction: Any, sample: Sample) -> Tally:
        own = [named(task.statistics(prediction, sample.parts[describes], classes), sample.row)] if describes else []
        return Tally(task.tally(prediction, sample, classes), 1, {}, own)

    tally = Tally()
    for sample, outcome in predict_all(predictor, samples, finish, threads):
        tally += Tally(skipped={sample.row.name: str(outcome)}) if isinstance(outcome, BadImageError) else outcome
    return tally
