"""What images' embeddings say: near-duplicates, leaks from the validation set, strangers, and a shifted pool."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

DUPLICATE = 0.06  # of the squared distance between two typical images
SHIFTED = 0.03  # the squared distance between two sets' means, over the variance within them
SHIFT_SAMPLE = 1000
EXACT_UP_TO = 20_000  # images; more go into an inverted file
BATCH = 1024


def signatures(embeddings: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Near only where both content and layout are. Resizing a copy moves its embedding more, so that counts less."""
    return np.hstack([embeddings.astype(np.float32) / 2, thumbnails.astype(np.float32)])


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


def duplicates(pieces: Iterable[np.ndarray], sample: np.ndarray, near: float, counted: np.ndarray) -> np.ndarray:
    """For each `counted` image, the row of an earlier one that it nearly repeats, or -1. `sample` trains the index."""
    originals, rows = _index(sample, len(counted)), np.empty(len(counted), np.int64)
    result, start = np.full(len(counted), -1), 0
    for batch in _batches(pieces):
        own = start + np.flatnonzero(counted[start : start + len(batch)])
        batch, start = batch[own - start], start + len(batch)
        if not len(own):
            continue
        earlier = _within(originals, batch, near)
        repeats = np.where(earlier >= 0, rows[earlier], -1)
        # Each is compared with originals only, so that a slow pan of a video does not chain into one image.
        is_close = np.tril(_squared_distances(batch) < near, -1)
        for row in np.flatnonzero(is_close.any(1) & (repeats < 0)):
            if len(found := np.flatnonzero(is_close[row] & (repeats < 0))):
                repeats[row] = own[found[0]]
        result[own], new = repeats, own[repeats < 0]
        rows[originals.ntotal : originals.ntotal + len(new)] = new
        originals.add(batch[repeats < 0])
    return result


def leaks(pieces: Iterable[np.ndarray], val: np.ndarray, near: float) -> np.ndarray:
    """For each image, the row of the validation image that it nearly repeats, or -1."""
    index = _filled(val)
    return np.concatenate([_within(index, batch, near) for batch in _batches(pieces)])


def distances(pieces: Iterable[np.ndarray], labeled: np.ndarray) -> np.ndarray:
    """From each image to the nearest labelled one. At 1, 95% of the labelled images have another that is nearer."""
    index, gaps = _filled(labeled), _squared_distances(labeled.astype(np.float32))
    gaps[gaps < 1e-4] = 4  # to itself or a copy; unit vectors are no farther apart
    found = np.concatenate([index.search(batch, 1)[0][:, 0] for batch in _batches(pieces)])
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


def _batches(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    return (piece[at : at + BATCH].astype(np.float32) for piece in pieces for at in range(0, len(piece), BATCH))


def _squared_distances(embeddings: np.ndarray) -> np.ndarray:
    centred = embeddings - embeddings[0]  # or rounding would hide the small ones
    lengths = np.square(centred).sum(1)
    return lengths[:, None] + lengths - 2 * (centred @ centred.T)


def _within(index: Any, queries: np.ndarray, near: float) -> np.ndarray:
    gaps, rows = index.search(queries, 1)
    return np.where(gaps[:, 0] < near, rows[:, 0], -1)


def _filled(embeddings: np.ndarray) -> Any:
    index = _index(embeddings, len(embeddings))
    index.add(embeddings.astype(np.float32))
    return index


def _index(sample: np.ndarray, count: int) -> Any:
    """An empty index for `count` images, which holds a byte for each dimension if they are many."""
    import faiss

    if count <= EXACT_UP_TO:
        return faiss.IndexFlatL2(sample.shape[1])
    index: Any = faiss.index_factory(sample.shape[1], f"IVF{max(1, min(int(2 * count**0.5), len(sample) // 40))},SQ8")
    index.cp.niter, index.nprobe = 5, 4
    index.train(sample.astype(np.float32))
    return index
