"""What images' embeddings say: near-duplicates, leaks from the validation set, strangers, and a shifted pool."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

DUPLICATE = 0.06  # of the squared distance between two typical images
SHIFTED = 0.03  # the squared distance between two sets' means, over the variance within them
SHIFT_SAMPLE = 1000
EXACT_UP_TO = 10_000  # images; more go into an inverted file
BATCH = 512
SKETCH = 128  # dimensions of a signature, which keep squared distances to about a tenth
CELL_IMAGES, PROBED_CELLS = 8, 16


def signatures(embeddings: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Near only where both content and layout are. Resizing a copy moves its embedding more, so that counts less."""
    both = np.hstack([embeddings.astype(np.float32) / 2, thumbnails.astype(np.float32)])
    return both @ _projection(both.shape[1])


def duplicate_distance(*sets: np.ndarray) -> float:
    """The squared distance below which two images are nearly the same, given how varied these are."""
    return DUPLICATE * 2 * float(np.concatenate(sets).astype(np.float32).var(0).sum()) + 1e-6


def is_shifted(val: np.ndarray, pool: np.ndarray) -> bool:
    """Whether the two sets' means differ both by more than chance, in 99 of 100 shuffles, and by enough to matter."""
    rng = np.random.default_rng(0)
    val, pool = (rng.permutation(x)[:SHIFT_SAMPLE].astype(np.float32) for x in (val, pool))
    both = np.concatenate([val, pool])
    contrast = np.concatenate([np.full(len(val), 1 / len(val)), np.full(len(pool), -1 / len(pool))]).astype(np.float32)
    shuffled = np.square(rng.permuted(np.tile(contrast, (400, 1)), axis=1) @ both).sum(1)
    found = np.square(contrast @ both).sum()
    return bool(found > np.quantile(shuffled, 0.99) and found - shuffled.mean() > SHIFTED * both.var(0).sum())


@contextmanager
def _one_faiss_thread() -> Iterator[None]:
    """Its threads and NumPy's would wait on each other, for twice as long as the work takes."""
    import faiss

    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(threads)


@_one_faiss_thread()
def duplicates(pieces: Iterable[np.ndarray], sample: np.ndarray, near: float, counted: np.ndarray) -> np.ndarray:
    """For each `counted` image, the row of an earlier one that it nearly repeats, or -1. `sample` trains the index."""
    originals, rows = _index(sample, len(counted)), np.empty(len(counted), np.int64)
    result, start = np.full(len(counted), -1), 0
    for batch in _batches(pieces):
        own = start + np.flatnonzero(counted[start : start + len(batch)])
        batch, start = batch[own - start], start + len(batch)
        if not len(own):
            continue
        gaps, earlier = (found[:, 0] for found in originals.search(batch, 1))
        repeats = np.where(gaps < near, rows[earlier], -1)
        # Each is compared with originals only, so that a slow pan of a video does not chain into one image.
        is_close = np.tril(_squared_distances(batch, batch) < near, -1)
        for row in np.flatnonzero(is_close.any(1) & (repeats < 0)):
            if len(found := np.flatnonzero(is_close[row] & (repeats < 0))):
                repeats[row] = own[found[0]]
        result[own], new = repeats, own[repeats < 0]
        rows[originals.ntotal : originals.ntotal + len(new)] = new
        originals.add(batch[repeats < 0])
    return result


def leaks(pieces: Iterable[np.ndarray], val: np.ndarray, near: float) -> np.ndarray:
    """For each image, the row of the validation image that it nearly repeats, or -1."""
    gaps, rows = _nearest(pieces, val)
    return np.where(gaps < near, rows, -1)


def distances(pieces: Iterable[np.ndarray], labeled: np.ndarray) -> np.ndarray:
    """From each image to the nearest labelled one. At 1, 95% of the labelled images have another that is nearer."""
    gaps = _squared_distances(labeled := labeled.astype(np.float32), labeled)
    gaps[gaps < 1e-4] = 4  # to itself or a copy; unit vectors are no farther apart
    found, _ = _nearest(pieces, labeled)
    return np.sqrt(found.clip(min=0) / np.quantile(gaps.min(1), 0.95, method="lower"))


def varied(embeddings: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Rows in the order of choosing: each has the most weight times distance from those before it."""
    embeddings, chosen = embeddings.astype(np.float32), []
    gaps = np.full(len(embeddings), 2.0)
    for _ in range(min(count, len(embeddings))):
        chosen.append(row := int(np.argmax((weights + 1e-9) * gaps)))
        gaps = np.minimum(gaps, np.sqrt((2 - 2 * (embeddings @ embeddings[row])).clip(min=0)))
        gaps[row] = -1
    return np.array(chosen, np.int64)


@cache
def _projection(width: int) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(0).normal(size=(width, min(width, SKETCH))))[0].astype(np.float32)


def _batches(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    return (piece[at : at + BATCH].astype(np.float32) for piece in pieces for at in range(0, len(piece), BATCH))


def _squared_distances(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    ours, theirs = ours - theirs[0], theirs - theirs[0]  # or rounding would hide the small ones
    gaps = ours @ (-2 * theirs.T)
    gaps += np.square(theirs).sum(1)
    gaps += np.square(ours).sum(1)[:, None]
    return gaps


def _nearest(pieces: Iterable[np.ndarray], known: np.ndarray) -> list[np.ndarray]:
    """For each image, the squared distance to the nearest of `known`, and its row."""
    known, found = known.astype(np.float32), []
    for batch in _batches(pieces):
        rows = (gaps := _squared_distances(batch, known)).argmin(1)
        found.append((gaps[np.arange(len(rows)), rows], rows))
    return list(map(np.concatenate, zip(*found, strict=True)))


def _index(sample: np.ndarray, count: int) -> Any:
    """An empty index for `count` images. For many it holds a byte for each dimension, in cells of a few images."""
    import faiss

    if count <= EXACT_UP_TO:
        return faiss.IndexFlatL2(sample.shape[1])
    bits = max(1, min((count // CELL_IMAGES).bit_length() // 2, (len(sample) // 40).bit_length() - 1))  # of each half
    index: Any = faiss.index_factory(sample.shape[1], f"IMI2x{bits},SQ8")
    index.nprobe, index.by_residual = PROBED_CELLS, False
    index.train(sample.astype(np.float32))
    return index
