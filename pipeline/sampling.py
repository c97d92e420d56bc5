"""Which sample fills which slot of which step. All of it is a pure function of (seed, step, slot)."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from ..storage.errors import UserError


class Purpose(IntEnum):
    """Keeps the random draws of one slot apart, so that adding a draw changes no other."""

    LABELED = 0
    UNLABELED = 1
    METHOD = 2
    LABELED_METHOD = 3
    NETWORK = 4


class Slots(NamedTuple):
    """One stream's places in a step's global batch."""

    own: range  # this worker's
    total: int
    fewest_groups: int  # that any worker holds


def slot_rng(seed: int, purpose: Purpose, step: int, slot: int) -> np.random.Generator:
    return np.random.default_rng([purpose, step, slot, seed])


def shuffled(position: int, size: int, key: tuple[int, ...]) -> int:
    """The item at `position` of an endless series of shuffles of range(size), in constant time and memory.

    Each pass is a keyed Feistel permutation of the next even power of two, reapplied until it lands in range.
    """
    epoch, item = divmod(position, size)
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask, epoch_key = (1 << half) - 1, xxh3_64_intdigest(repr((*key, epoch)).encode())
    while True:
        left, right = item >> half, item & mask
        for turn in range(8):
            left, right = right, left ^ xxh3_64_intdigest((right << 3 | turn).to_bytes(8), epoch_key) & mask
        item = left << half | right
        if item < size:
            return item


class Stream:
    """An endless order over several data sets: one shuffle of them all, or a weighted mix of their own shuffles."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, key: tuple[int, ...]) -> None:
        self._sizes, self._key = list(sizes), key
        self._starts = [0, *accumulate(sizes)]
        self._turns = _turns(weights) if weights else []
        self._shares = [sum(source == n for source, _ in self._turns) for n in range(len(sizes))]

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The data set's number and the row in it."""
        if not self._turns:
            item = shuffled(position, self._starts[-1], self._key)
            source = bisect_right(self._starts, item) - 1
            return source, item - self._starts[source]
        cycle, turn = divmod(position, len(self._turns))
        source, earlier = self._turns[turn]
        return source, shuffled(cycle * self._shares[source] + earlier, self._sizes[source], (*self._key, source))

    def distinct(self, draws: int) -> int:
        """How many different images the first `draws` positions hold."""
        if not self._turns:
            return min(draws, self._starts[-1])
        cycles, rest = divmod(draws, len(self._turns))
        return sum(
            min(size, cycles * self._shares[n] + sum(source == n for source, _ in self._turns[:rest]))
            for n, size in enumerate(self._sizes)
        )


def worker_slots(slots: int, group: int, rank: int, workers: int) -> range:
    """A worker's share of the global batch: whole groups, as evenly as they go."""
    groups = slots // group
    return range(group * (groups * rank // workers), group * (groups * (rank + 1) // workers))


def step_slots(labeled: int, unlabeled: int, group: int, rank: int, workers: int) -> list[Slots]:
    """For each stream. Where it can, a worker holds the labelled slots that go with its unlabelled ones."""
    times = labeled // unlabeled if unlabeled and not labeled % unlabeled else 1
    return [
        Slots(worker_slots(count, group * each, rank, workers), count, count // (group * each) // workers * each)
        for count, each in ((labeled, times), (unlabeled, 1))
    ]


def check_workers(batch: int, group: int, workers: int, labeled_ratio: float | None = None) -> None:
    share = min(1, labeled_ratio or 1)
    if workers > (most := int(batch * share) // group):
        raise UserError(
            f"{workers} workers cannot share batch={batch}: each needs a group of {group} images of each stream. "
            f"Use --set batch={round(workers * group / share)}, or --workers {most}."
        )


def _turns(weights: Sequence[float]) -> list[tuple[int, int]]:
    """One cycle of (source, its earlier turns in the cycle), with each source's turns evenly spread."""
    shares = [max(1, round(10_000 * weight / sum(weights))) for weight in weights]
    common = math.gcd(*shares)
    times = [((turn + 0.5) / share, n, turn) for n, share in enumerate(shares) for turn in range(share // common)]
    return [(source, turn) for _, source, turn in sorted(times)]
