"""`labelmill label`."""

import time
from functools import partial
from typing import Any

from ..pipeline.config import Config
from ..pipeline.model_files import ModelFile
from ..storage.documents import notes_of, require_empty, require_same
from ..storage.errors import DamagedError, check_bad_share, listed
from ..storage.labels import LabelsRecord, clear_unfinished, commit_labels, finished_shards, read_markers
from ..storage.location import Location, Where
from ..storage.pools import Pool, Unit
from .actors import SetAside, Work, run_units
from .cluster import check_worker_count
from .console import Result, progress, skipped_fields, timing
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
    elif finished_shards(output):  # labels that hold nothing yet bind no setting
        digest = "the digest of the model's weights"
        require_same(output, saved.defining | {digest: saved.model_digest}, job.defining | {digest: job.model_digest})
    markers = read_markers(output, job)
    units = list(images.units(markers, output))
    job.save(output)
    clear_unfinished(output, list(markers))

    todo = sum(len(unit.rows) for unit in units)
    skipped = {name: reason for marker in markers.values() for name, reason in notes_of(marker)["skipped"].items()}
    work = Work(partial(_labeler, file, config, output, job), units, lambda unit: len(unit.rows), runs_network=True)
    set_aside = []
    with progress("Labelling", job.pool_images, job.pool_images - todo) as bar:
        for unit, outcome in run_units(work, workers, bar, job.pool_images - todo):
            if isinstance(outcome, SetAside):
                set_aside.append(f"{_describe(unit)}: {outcome.reason}")
            else:
                skipped |= outcome
                check_bad_share(skipped, job.pool_images, config.max_bad, "--set max_bad=SHARE")
    check_bad_share(skipped, job.pool_images, config.max_bad, "--set max_bad=SHARE")

    markers = read_markers(output, job)
    manifest = markers and commit_labels(output, job, markers, images.joined(list(markers.values()), output))
    if set_aside or not manifest:
        raise DamagedError(
            f"{len(set_aside)} shards were set aside, and the others are labelled. {listed(set_aside, 20)}. "
            "Mend the cause and run the command again."
        )
    result = {"location": output.url, "model": job.model, "images": manifest.images, **skipped_fields(skipped)}
    return result | {"shards": len(markers), "resumed_from": job.pool_images - todo} | timing(began, todo)


def _labeler(*arguments: Any) -> Any:
    from ..pipeline.workers import Labeler  # on the worker, so that a driver of actors need not load torch

    return Labeler(*arguments)


def _describe(unit: Unit) -> str:
    return f"{len(unit.rows)} images from {unit.rows['name'][0]} on, in {unit.rows['image_file'][0]}"
