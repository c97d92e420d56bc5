"""One worker's batches: read by byte range and cropped on threads, ahead of need."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..storage.ahead import REMOTE_THREADS, held_back, map_ahead
from ..storage.dataset import Dataset, SpanIndex
from ..storage.errors import BadImageError, DamagedError, UserError
from ..storage.index import Sample, read_samples
from ..storage.shards import locate
from .fitting import Fitted
from .hardware import Worker
from .sampling import Purpose, Slots, Stream, slot_rng, step_slots

CACHED_BYTES = 512 << 20  # a labelled set up to this size is read only once
SAMPLES_AHEAD = 64
STAND_IN_TRIES = 100

SampleId = tuple[int, int, int]  # a sample's stream, data set and row
WeakView = Callable[[Sample, int, np.random.Generator, float, bool], dict[str, np.ndarray]]


@dataclass
class Batch:
    """A worker's slots of one step."""

    labeled: dict[str, Tensor]
    unlabeled: dict[str, Tensor] = field(default_factory=dict)
    rngs: list[np.random.Generator] = field(default_factory=list)  # the method's, one for each unlabelled slot
    labeled_rngs: list[np.random.Generator] = field(default_factory=list)
    slots: list[Slots] = field(default_factory=list)  # of each stream
    samples: list[SampleId] = field(default_factory=list)
    bad: dict[str, str] = field(default_factory=dict)  # corrupt samples that were replaced, with reasons


class Drawn(NamedTuple):
    sample: SampleId
    view: dict[str, np.ndarray]
    bad: dict[str, str]


class Feed:
    """The weak views of one stream: the labelled set, or the pools."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        left_out: Sequence[np.ndarray],
        purpose: Purpose,
        config: Fitted,
        view: WeakView,
    ) -> None:
        self._gaps = [rows - np.arange(len(rows)) for rows in left_out]  # how many kept rows come before each
        self.sizes = [len(dataset) - len(rows) for dataset, rows in zip(datasets, left_out, strict=True)]
        self.datasets, self._purpose, self._config, self._view = datasets, purpose, config, view
        is_labeled = purpose == Purpose.LABELED
        parts = [part for part in datasets[0].manifest.parts if all(part in d.manifest.parts for d in datasets)]
        kind, is_stored = datasets[0].manifest.kind, config.method == "self-training" and not is_labeled
        wanted = {*kind.inputs, *[kind.target] * (is_labeled or is_stored), *["confidence"] * is_stored}
        parts = [part for part in parts if part in wanted]
        self._spans = [SpanIndex(dataset, parts) for dataset in datasets]
        weights = None if is_labeled else config.pool_weights
        self.stream = Stream(self.sizes, weights, (config.seed, int(purpose)))
        is_cached = is_labeled and self._spans[0].total_bytes <= CACHED_BYTES
        self._sample = cache(self._read) if is_cached else self._read
        files = (
            locate(d.location, file) for d, spans in zip(datasets, self._spans, strict=True) for file in spans.files
        )
        self.is_local = all(file.is_local for file in files)

    def draw(self, step: int, slot: int, position: int) -> Drawn:
        config = self._config
        rng = slot_rng(config.seed, self._purpose, step, slot)
        source, number = self.stream[position]
        dataset, bad = self.datasets[source], {}
        for _ in range(STAND_IN_TRIES):
            row = number + int(self._gaps[source].searchsorted(number, "right"))
            try:
                view = self._view(self._sample(source, row), config.crop, rng, config.rescale, config.mirror)
                return Drawn((int(self._purpose), source, row), view, bad)
            except (BadImageError, DamagedError) as error:
                reason = bad[f"{dataset.name_of(row)} in {dataset.location}"] = str(error)
                number = int(rng.integers(self.sizes[source]))
        raise UserError(f"{dataset.location} gave only corrupt images ({reason}). Check it with `inspect --verify`.")  # type: ignore

    def _read(self, source: int, row: int) -> Sample:
        return next(read_samples(self.datasets[source].location, [self._spans[source][row]]))


class Loader:
    def __init__(
        self,
        labeled: Dataset,
        pools: Sequence[Dataset],
        config: Fitted,
        view: WeakView,
        worker: Worker,
        left_out: Sequence[np.ndarray] = (),
    ) -> None:
        """`left_out` has rows that are never drawn, for the labelled set and then each pool."""
        left_out = left_out or [np.empty(0, int)] * (1 + len(pools))
        self._config, self._worker = config, worker
        self._feeds = [Feed([labeled], left_out[:1], Purpose.LABELED, config, view)]
        if pools:
            self._feeds.append(Feed(pools, left_out[1:], Purpose.UNLABELED, config, view))
        self._threads = worker.cpus if all(feed.is_local for feed in self._feeds) else REMOTE_THREADS

    def name_of(self, sample: SampleId) -> str:
        stream, source, row = sample
        return self._feeds[stream].datasets[source].name_of(row)

    def images(self, purpose: Purpose) -> int:
        return sum(self._feeds[purpose].sizes)

    def draws(self, steps: int) -> tuple[int, int]:
        """How many labelled and unlabelled samples the first `steps` steps take, over all workers."""
        config = self._config
        with_pool = 0 if config.method == "supervised" else max(0, steps - config.burn_in)
        each = round(config.batch * config.labeled_ratio)
        alone = 2 * config.batch if config.labeled_ratio >= 1 else each
        return alone * (steps - with_pool) + each * with_pool, config.batch * with_pool

    def distinct(self, steps: int) -> tuple[int, int]:
        """How many different labelled and unlabelled images those are."""
        counts = [feed.stream.distinct(draws) for feed, draws in zip(self._feeds, self.draws(steps), strict=False)]
        return counts[0], sum(counts[1:])

    def first_views(self, purpose: Purpose, count: int, each: int) -> Iterator[dict[str, Tensor]]:
        """Crops of a stream's first samples, `each` at a time and the same on any worker, with their `source`."""
        feed, unused_step = self._feeds[purpose], self._config.steps
        drawn = map_ahead(lambda slot: feed.draw(unused_step, slot, slot), range(count), self._threads)
        while some := list(islice(drawn, each)):
            yield self._stack(some) | {"source": torch.tensor([one.sample for one in some])}

    def batches(self, start: int) -> Generator[Batch, None, None]:
        """The batches of steps `start` onwards, on the worker's device."""
        threads = ThreadPoolExecutor(self._threads, "loader")
        steps_ahead = max(2, SAMPLES_AHEAD * self._worker.count // (2 * self._config.batch))
        try:
            submitted = (self._submit(step, threads) for step in range(start, self._config.steps))
            for step, futures in enumerate(held_back(submitted, steps_ahead), start):
                labeled, unlabeled = ([future.result() for future in stream] for stream in futures)
                slots = self._slots(step)
                rngs = (
                    [slot_rng(self._config.seed, purpose, step, slot) for slot in stream.own]
                    for purpose, stream in ((Purpose.METHOD, slots[1]), (Purpose.LABELED_METHOD, slots[0]))
                )
                yield Batch(
                    self._stack(labeled),
                    self._stack(unlabeled),
                    next(rngs),
                    next(rngs),
                    slots,
                    [drawn.sample for drawn in labeled + unlabeled],
                    {name: reason for drawn in labeled + unlabeled for name, reason in drawn.bad.items()},
                )
        finally:
            threads.shutdown(cancel_futures=True)

    def _submit(self, step: int, threads: ThreadPoolExecutor) -> list[list[Future[Drawn]]]:
        return [
            [threads.submit(self._feeds[n].draw, step, slot, first + slot) for slot in slots.own]
            for n, (first, slots) in enumerate(zip(self.draws(step), self._slots(step), strict=True))
        ]

    def _slots(self, step: int) -> list[Slots]:
        labeled, unlabeled = (now - before for before, now in zip(self.draws(step), self.draws(step + 1), strict=True))
        return step_slots(labeled, unlabeled, self._config.group, self._worker.rank, self._worker.count)

    def _stack(self, samples: list[Drawn]) -> dict[str, Tensor]:
        return {
            key: self._worker.upload(_evened([drawn.view[key] for drawn in samples]))
            for key in (samples[0].view if samples else ())
        }


def _evened(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Lists of boxes are padded with rows of zeros."""
    if len({array.shape for array in arrays}) == 1:
        return arrays
    return [np.pad(array, ((0, max(map(len, arrays)) - len(array)), (0, 0))) for array in arrays]
