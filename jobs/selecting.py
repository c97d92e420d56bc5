"""`labelmill select`."""

import math
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ..pipeline.labelled_pool import LabelledPool
from ..pipeline.rankings import RANKINGS
from ..storage.claims import claimed
from ..storage.documents import write_table
from ..storage.errors import UserError, listed, unknown
from ..storage.location import Location, Where
from ..storage.selections import RANKING, write_selection
from ..storage.targets import counts_in
from .console import MOST_LISTED, Result, timing, warn
from .statistics import incompleteness, open_pool

LEAST_PRESENCE = 0.005  # of an image, for it to count as showing a class


def select(
    labels: Where,
    dataset: Where,
    *,
    by: str = "reliable",
    count: int | None = None,
    share: float | None = None,
    min_confidence: float = 0,
    classes: str | Sequence[str] = (),
    dedupe: bool = False,
    keep_leaks: bool = False,
) -> Result:
    """Filter and rank a labelled pool's images, and make the first of them a data set. No image is copied."""
    began, by, root, pool = time.monotonic(), by.lower(), Location.of(dataset), open_pool(labels)
    job, names = pool.finished.job, [classes] if isinstance(classes, str) else list(classes)
    if by not in RANKINGS:
        raise unknown("ranking", by, RANKINGS)
    if (count is not None and (count < 1 or share is not None)) or not 0 < (1 if share is None else share) <= 1:
        raise UserError("Give either a --count of 1 or more, or a --share above 0 and up to 1.")
    if not 0 <= min_confidence < 1:
        raise UserError(f"--min-confidence {min_confidence:g} is not from 0 up to 1. Write it as in 0.9.")
    if missing := [name for name in names if name not in job.classes]:
        raise unknown("class", missing[0], job.classes)
    for caveat in incompleteness(pool.finished):
        warn(caveat)

    rows, ids, pixels, sure = pool.class_rows
    drops = {"unsure": pool.confidence < min_confidence}
    if names:
        shows = np.isin(ids, list(map(job.classes.index, names)))
        shows &= pixels >= LEAST_PRESENCE * pool.column("count")[rows]
        if pool.kind.has_boxes:  # most stored boxes are faint
            shows &= pixels * sure >= pool.kind.threshold
        drops["other_classes"] = np.bincount(rows[shows], minlength=len(pool)) == 0
    if not keep_leaks and by != "errors":
        if pool.leak_of is None:
            warn("These labels came without a validation set, so copies of its images cannot be left out.")
        else:
            drops["leaked"] = pool.leak_of >= 0
    if dedupe:
        drops["duplicates"] = pool.duplicate_of(~np.any(list(drops.values()), axis=0)) >= 0
    if pool.kind.has_volumes:
        drops = _by_volume(pool, drops)
    left_out = {reason: int(dropped.sum()) for reason, dropped in drops.items() if dropped.any()}
    if not len(allowed := np.flatnonzero(~np.any(list(drops.values()), axis=0))):
        reasons = listed(f"{number} {reason.replace('_', ' ')}" for reason, number in left_out.items())
        raise UserError(f"No image is left to select ({reasons}). Loosen the filters, or add --keep-leaks.")
    if count and count > len(allowed):
        warn(f"Only {len(allowed)} images pass the filters, and --count asks for {count}.")
    chosen, scores = RANKINGS[by](pool, allowed, min(len(allowed), count or math.ceil((share or 1) * len(pool))))
    if pool.kind.has_volumes:
        chosen = _whole_volumes(pool.finished.dataset.units, chosen)

    source, is_chosen, parts = pool.finished.dataset, np.isin(rows, chosen), job.parts
    by_class = {n: int(total) for n, total in enumerate(np.bincount(ids[is_chosen], pixels[is_chosen])) if total}
    if "truth" in parts:  # the people's labels are worth more than the model's
        parts, by_class = [*pool.kind.inputs, "truth"], Counter[int]()
        for sample in source.samples(chosen.tolist(), ["truth"]):
            by_class.update(counts_in(pool.kind.target, sample.parts["truth"]))
    criteria = {"--by": by, "--count": count, "--share": share, "--min-confidence": min_confidence, "--class": names}
    with claimed(root):
        criteria |= {"--dedupe": dedupe, "--keep-leaks": keep_leaks}
        selection = write_selection(source, chosen, root, parts, criteria, by_class)
        in_order = pa.concat_tables(selection.tables(["name"])).take(np.searchsorted(np.sort(chosen), chosen))
        write_table(root / RANKING, ranking := in_order.append_column("score", pa.array(scores[chosen], pa.float64())))
    result = {"location": root.url, "by": by, "images": len(chosen), "of": len(pool), "left_out": left_out}
    return (
        result
        | {"first": ranking[:MOST_LISTED].to_pylist(), "ranking": (root / RANKING).url}
        | timing(began, len(pool))
    )


def _by_volume(pool: LabelledPool, drops: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A volume is left out where most of its slices are, or where none of them shows a wanted class."""
    shares = {reason: pool.finished.dataset.by_unit(own) for reason, own in drops.items()}
    return {reason: own == 1 if reason == "other_classes" else own > 0.5 for reason, own in shares.items()}


def _whole_volumes(volumes: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """At least as many slices, from the same volumes in the order in which they first come."""
    ranks, (own, first) = np.full(len(volumes), len(volumes)), np.unique(volumes[chosen], return_index=True)
    ranks[own] = first
    order = np.argsort(ranks[volumes], kind="stable")
    return order[ranks[volumes][order] <= ranks[volumes][order[len(chosen) - 1]]]
