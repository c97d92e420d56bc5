"""The orders in which `select` takes a pool's images. Each gives the best `count` rows, and every row's score."""

from collections.abc import Callable
from itertools import chain, islice

import numpy as np

from ..storage.errors import UserError
from .labelled_pool import LabelledPool
from .similarity import varied

MOST_VARIED = 10_000
CANDIDATES = 5  # of the least sure images, for each place on a varied shortlist

Ranked = tuple[np.ndarray, np.ndarray]


def _top(scores: np.ndarray, allowed: np.ndarray, count: int) -> Ranked:
    return allowed[np.argsort(-scores[allowed], kind="stable")[:count]], scores


def reliable(pool: LabelledPool, allowed: np.ndarray, count: int) -> Ranked:
    return _top(pool.confidence, allowed, count)


def balanced(pool: LabelledPool, allowed: np.ndarray, count: int) -> Ranked:
    """The classes take turns, each choosing the image that shows it most, and most surely."""
    rows, ids, pixels, confidence = pool.class_rows
    worth = np.sqrt(pixels / pool.column("count")[rows]) * confidence**2
    order = np.lexsort((-worth, ids))
    order = order[np.isin(rows[order], allowed)]
    queues = [iter(own) for own in np.split(rows[order], np.flatnonzero(np.diff(ids[order])) + 1)]
    chosen: dict[int, None] = {}
    while queues and len(chosen) < count:
        for queue in list(queues):
            if (row := next((row for row in map(int, queue) if row not in chosen), None)) is None:
                queues.remove(queue)
            else:
                chosen[row] = None
    rest = (row for row in allowed.tolist() if row not in chosen)  # images in which nothing was found
    return np.array(list(islice(chain(chosen, rest), count)), np.int64), pool.confidence


def unsure(pool: LabelledPool, allowed: np.ndarray, count: int) -> Ranked:
    """The least sure images are often alike, so this spreads out among them."""
    if count > MOST_VARIED:
        raise UserError(f"--by unsure makes a shortlist for people to label. Give a --count of up to {MOST_VARIED:,}.")
    doubt, is_candidate, pieces, start = pool.doubt, np.zeros(len(pool), bool), [], 0
    is_candidate[_top(doubt, allowed, CANDIDATES * count)[0]] = True
    for piece in pool.vectors():
        pieces.append(piece[is_candidate[start : (start := start + len(piece))]])
    return np.flatnonzero(is_candidate)[varied(np.concatenate(pieces), doubt[is_candidate], count)], doubt


def odd(pool: LabelledPool, allowed: np.ndarray, count: int) -> Ranked:
    if pool.distance is None:
        raise UserError("--by odd compares with the labelled set, which only a run knows. Label with the run as MODEL.")
    return _top(pool.distance, allowed, count)


def errors(pool: LabelledPool, allowed: np.ndarray, count: int) -> Ranked:
    return _top(pool.disagreement(), allowed, count)


RANKINGS: dict[str, Callable[[LabelledPool, np.ndarray, int], Ranked]] = {
    ranking.__name__: ranking for ranking in (reliable, balanced, unsure, odd, errors)
}
