"""Doing work ahead of need while keeping its order, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
REMOTE_THREADS = 32  # a request to an object store is mostly waiting


def held_back(items: Iterable[T], count: int) -> Iterator[T]:
    """The items in order, with `count` more already taken from their source."""
    waiting: deque[T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, with up to `threads` calls running ahead. With no threads it is plain `map`."""
    if not threads:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        for future in held_back((pool.submit(function, item) for item in items), threads):
            yield future.result()


def in_background(items: Iterator[T], count: int = 2) -> Iterator[T]:
    """The items in order, taken from their source on another thread. None of them may be None."""
    with ThreadPoolExecutor(1) as thread:
        for future in held_back((thread.submit(next, items, None) for _ in repeat(None)), count):
            if (item := future.result()) is None:
                return
            yield item
