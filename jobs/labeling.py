"""`labelmill label`."""

import time
from functools import partial
from typing import Any

from ..pipeline.config import Config
from ..pipeline.model_files import ModelFile
from ..storage.documents import require_empty, require_same
from ..storage.errors import DamagedError, check_bad_share, listed
from ..storage.labels import Finished, LabelsRecord, clear_unfinished, commit_labels
from ..storage.location import Location, Where
from ..storage.pools import Pool, Unit
from .actors import SetAside, Work, run_units
from .cluster import check_worker_count
from .console import Result, progress, skipped_fields, timing, warn
from .settings import Settings, read_settings


def label(
    model: Where, pool: Where, labels: Where, *, workers: int | None = None, settings: Settings | None = None
) -> Result:
    """Write a mask, a confidence map and statistics for each image. Running it again does only what is missing."""
    began = time.monotonic()
    check_worker_count(workers)
    config = Config.parse(read_settings(settings), "label")
    file, images, output = ModelFile.open(model), Pool.open(Location.of(pool)), Location.of(labels)
    job = LabelsRecord(
        model=file.location.url,
        model_digest=file.digest,
        task=file.card.task,
        classes=file.card.classes,
        parts=["image", "mask", *(["confidence"] if config.confidence_scale else [])],
        config=config.used_by("label"),
        defining=config.defining("label"),
        pool=images.location.url,
        pool_images=len(images.index),
    )
    saved = LabelsRecord.find(output)
    if saved is None:
        require_empty(output, "labels")
    elif Finished.read(output, saved, []).markers:  # labels that hold nothing yet bind no setting
        digest = "the digest of the model's weights"
        require_same(output, saved.defining | {digest: saved.model_digest}, job.defining | {digest: job.model_digest})
    finished = Finished.read(output, job)
    units = list(images.units(finished, output))
    for message in images.notes:
        warn(message)
    job.save(output)
    clear_unfinished(output, list(finished.markers))

    todo = sum(len(unit.rows) for unit in units)
    work = Work(partial(_labeler, file, config, output, job), units, lambda unit: len(unit.rows), runs_network=True)
    set_aside, skipped = [], {}
    with progress("Labelling", job.pool_images, job.pool_images - todo) as bar:
        for unit, outcome in run_units(work, workers, bar, job.pool_images - todo):
            if isinstance(outcome, SetAside):
                set_aside.append(f"{_describe(unit)}: {outcome.reason}")
            else:
                skipped |= outcome
                check_bad_share(skipped, job.pool_images, config.max_bad, "--set max_bad=SHARE")

    finished = Finished.read(output, job)
    check_bad_share(finished.skipped, job.pool_images, config.max_bad, "--set max_bad=SHARE")
    if finished.images:
        commit_labels(output, finished, images.relocated(finished.index))
    if set_aside:
        raise DamagedError(
            f"{len(set_aside)} shards were set aside, and the others are labelled. {listed(set_aside, 20)}. "
            "Mend the cause and run the command again."
        )
    result = {"location": output.url, "model": job.model, "images": finished.images, **skipped_fields(finished.skipped)}
    return result | {"shards": len(finished.markers), "resumed_from": job.pool_images - todo} | timing(began, todo)


def _labeler(*arguments: Any) -> Any:
    from ..pipeline.workers import Labeler  # on the worker, so that a driver of actors need not load torch

    return Labeler(*arguments)


def _describe(unit: Unit) -> str:
    return f"{len(unit.rows)} images from {unit.rows['name'][0]} on, in {unit.rows['image_file'][0]}"
