"""`labelmill stats`."""

import numpy as np

from ..pipeline.labelled_pool import LabelledPool
from ..pipeline.model_files import ModelFile
from ..pipeline.similarity import SHIFT_SAMPLE, is_shifted
from ..pipeline.statistics import COLUMNS, summarise, threshold_bin
from ..pipeline.trust import LEAST_IMAGES, Judged, held_out, reliability, validation_results
from ..storage.errors import UserError, listed
from ..storage.labels import Finished
from ..storage.location import Location, Where
from ..storage.runs import Rounds, RunRecord
from ..storage.statistics import BINS
from ..storage.tasks import KINDS
from .console import Result, warn

MOST_NAMED = 100
UNLIKE = (
    "The pool looks unlike the validation set, so the estimated accuracy and the precisions do not hold for it. "
    "Label a random sample of the pool, and validate on that."
)


def stats(
    labels: Where,
    *,
    threshold: float | None = None,
    precision: float | None = None,
    val: Where | None = None,
    similar: bool = False,
) -> Result:
    """A labelled pool's class shares and confidence, and how accurate that is. For a run, the latter alone."""
    root = Location.of(labels)
    if root.is_file() or RunRecord.find(root) or Rounds.find(root):
        return _of_model(ModelFile.open(root), threshold, precision, val is not None or similar)
    result = describe_pool(open_pool(root, val), threshold, precision, similar)
    del result["class_histograms"]  # for the report alone
    for caveat in result["caveats"]:
        warn(caveat)
    return result


def open_pool(labels: Where, val: Where | None = None) -> LabelledPool:
    pool = LabelledPool.open(Location.of(labels))
    if not len(pool):
        raise UserError(f"{pool.finished.root} holds no labelled image yet. Run its `labelmill label` again.")
    return pool if val is None else pool.validated_by(LabelledPool.open(Location.of(val)))


def judged_for(pool: LabelledPool) -> Judged | str:
    """The validation set's predictions, made as the pool's were. Or else why there are none."""
    mend = "Label a labelled set with the same model and settings, and give that output as --val."
    if not pool.reference or "truth" not in pool.reference.tables:
        return (
            f"Confidence is not accuracy, and these weights came without results on a held-out validation set. {mend}"
        )
    if pool.reference.views != pool.finished.job.views:
        return f"The run validated with other inference, flip or scales, so its accuracy does not carry over. {mend}"
    return validation_results(pool.reference.tables, pool.kind.has_volumes, len(pool.finished.job.classes))


def incompleteness(done: Finished) -> list[str]:
    text = f"{done.root} is incomplete: it holds {done.images} of its pool's {done.job.pool_images} images so far."
    return [] if done.is_complete else [text]


def describe_pool(
    pool: LabelledPool, threshold: float | None, precision: float | None, similar: bool, duplicates: bool = True
) -> Result:
    finished, job, caveats = pool.finished, pool.finished.job, incompleteness(pool.finished)
    threshold = pool.kind.threshold if threshold is None else threshold
    tables = (table for (table,) in finished.tables(("classes", COLUMNS)))
    result: Result = {"task": job.task, "images": finished.images, "skipped": len(finished.skipped)}
    result |= summarise(tables, job.classes, threshold, pool.kind.units)
    judged, val = judged_for(pool), pool.known("embeddings")
    result |= dict.fromkeys(("estimated_accuracy", "estimated_accuracy_interval"))
    if isinstance(judged, str) or val is None:
        if precision is not None:
            raise UserError(f"--precision cannot be met. {judged}")
        caveats.append(str(judged))
    else:
        held = describe_held_out(judged, job.classes, threshold, precision)
        result |= held | {"classes": [a | b for a, b in zip(result["classes"], held["classes"], strict=True)]}
        if (estimate := pool.estimate_accuracy(judged)) is None:
            units = "volumes" if pool.kind.has_volumes else "images"
            caveats.append(
                f"Estimating the pool's accuracy takes predictions on {LEAST_IMAGES} validation {units} or more."
            )
        else:
            result["estimated_accuracy"] = estimate.value
            result["estimated_accuracy_interval"] = {"low": estimate.low, "high": estimate.high}
        result["unlike_validation"] = is_shifted(val, pool.sample(SHIFT_SAMPLE))
        caveats += [UNLIKE] * result["unlike_validation"]
    if similar:
        result |= (_describe_duplicates(pool) if duplicates else {}) | _describe_likeness(pool)
        if result.get("leaked"):
            caveats.append(
                f"{result['leaked']} pool images nearly repeat validation images. If the model was trained on this "
                "pool, its validation scores are too high. `labelmill select` leaves them out."
            )
        if copies := pool.labeled_leaks:
            caveats.append(
                f"{len(copies)} validation images nearly repeat labelled images, so the scores and the estimate are "
                f"too high: {listed(copies)}. Take them out of one of the two sets."
            )
    return result | {"caveats": caveats}


def describe_held_out(judged: Judged, classes: list[str], threshold: float, precision: float | None) -> Result:
    """Precision and coverage on the validation set: at `threshold`, and at each class's own for a wanted precision."""
    if precision is not None and not 0 < precision < 1:
        raise UserError(f"--precision {precision:g} is not a share between 0 and 1. Write it as in 0.98.")
    first, (every, correct) = threshold_bin(threshold), judged.by_class(len(classes))
    rows = [{"class": name} | held_out(every[n], correct[n], first) for n, name in enumerate(classes)]
    for number, own in enumerate(judged.thresholds(precision, len(classes)) if precision else ()):
        coverage = held_out(every[number], correct[number], own)["coverage"]
        rows[number] |= {"own_threshold": None if own is None else own / BINS, "own_coverage": coverage}
    pixels, right = every.sum(0), correct.sum(0)
    overall = {
        "validation_images": len(judged.confidence),
        "validation_accuracy": held_out(pixels, right, 0)["precision"],
    }
    return overall | held_out(pixels, right, first) | {"classes": rows, "reliability": reliability(pixels, right)}


def thresholds_for(labels: Location, precision: float, val: Where | None) -> tuple[int, ...]:
    """Each class's threshold in percent. One that the validation set cannot vouch for keeps nothing."""
    pool = open_pool(labels, val)
    if isinstance(judged := judged_for(pool), str):
        raise UserError(f"--precision cannot be met. {judged}")
    if (known := pool.known("embeddings")) is not None and is_shifted(known, pool.sample(SHIFT_SAMPLE)):
        raise UserError(
            f"--precision cannot be met: {labels} looks unlike the validation set, so that cannot vouch for any "
            "threshold. Give --threshold, or as --val the labels of a labelled random sample of this pool."
        )
    rows = describe_held_out(judged, pool.finished.job.classes, 0, precision)["classes"]
    if dropped := [row["class"] for row in rows if row["own_threshold"] is None]:
        warn(f"No threshold reaches that precision for {listed(dropped, 20)}, so no such {pool.kind.unit} is kept.")
    return tuple(BINS if row["own_threshold"] is None else round(BINS * row["own_threshold"]) for row in rows)


def _of_model(model: ModelFile, threshold: float | None, precision: float | None, needs_pool: bool) -> Result:
    if needs_pool:
        raise UserError(f"--val and --similar apply to labels, and {model.location} is a model. Leave them out.")
    if not (reference := model.reference) or "truth" not in reference.tables:
        raise UserError(
            f"{model.location} is not the best model of a run with a held-out --val. Give such a run, or labels."
        )
    kind = KINDS[model.card.task]
    threshold = kind.threshold if threshold is None else threshold
    judged = validation_results(reference.tables, kind.has_volumes, len(model.card.classes))
    return {"threshold": threshold} | describe_held_out(judged, model.card.classes, threshold, precision)


def _describe_duplicates(pool: LabelledPool) -> Result:
    dataset, original = pool.finished.dataset, pool.duplicate_of()
    repeats = np.flatnonzero(original >= 0)
    pairs = zip(dataset.names(repeats[:MOST_NAMED]), dataset.names(original[repeats[:MOST_NAMED]]), strict=True)
    return {"duplicates": len(repeats), "duplicate_images": [{"name": a, "repeats": b} for a, b in pairs]}


def _describe_likeness(pool: LabelledPool) -> Result:
    """Counts, and the first images of each kind by name."""
    dataset, result = pool.finished.dataset, {}
    if pool.reference and pool.leak_of is not None:
        leaks = np.flatnonzero(pool.leak_of >= 0)
        theirs = pool.reference.tables["embeddings"]["name"].take(pool.leak_of[leaks[:MOST_NAMED]]).to_pylist()
        pairs = zip(dataset.names(leaks[:MOST_NAMED]), theirs, strict=True)
        result |= {"leaked": len(leaks), "leaked_images": [{"name": a, "validation_image": b} for a, b in pairs]}
    if pool.distance is not None:
        far = np.argsort(-pool.distance)[: np.count_nonzero(pool.distance > 1)]
        pairs = zip(dataset.names(far[:MOST_NAMED]), pool.distance[far].tolist(), strict=False)
        result |= {"far_from_labeled": len(far), "far_images": [{"name": a, "distance": b} for a, b in pairs]}
    return result
