"""`labelmill label`."""

import time
from functools import partial
from typing import Any

from ..pipeline.config import Config
from ..pipeline.model_files import ModelFile, classes_match
from ..storage.claims import claimed
from ..storage.dataset import Manifest
from ..storage.documents import require_empty, require_same
from ..storage.errors import UserError, check_bad_share
from ..storage.generations import Packing
from ..storage.labels import Finished, LabelsRecord
from ..storage.location import Location, Where
from ..storage.pools import Pool, Todo
from ..storage.runs import RunRecord, RunState
from ..storage.tasks import KINDS
from .cluster import check_worker_count
from .console import Result, skipped_fields, timing, warn
from .dispatch import SetAsideError, run_units
from .estimating import estimate
from .packing import pack
from .settings import Settings, read_settings
from .work import Work

SLICES = "slices"  # in the labels of volumes that were not packed


def label(
    model: Where,
    pool: Where,
    labels: Where,
    *,
    workers: int | None = None,
    limit: int | None = None,
    dry_run: bool = False,
    settings: Settings | None = None,
) -> Result:
    """Write each image's labels, their confidence and their statistics. Running it again does only what is missing."""
    began = time.monotonic()
    check_worker_count(workers)
    if limit is not None and limit < 1:
        raise UserError(f"--limit {limit} leaves nothing to label. Give 1 or more.")
    config = Config.parse(read_settings(settings), "label")
    file, output = ModelFile.open(model), Location.of(labels)
    _warn_if_unfinished(file.location.parent)
    source, kind = Location.of(pool), KINDS[file.card.task]
    if kind.has_volumes and not (dry_run or Manifest.find(source) or Packing.find(source)):
        source = _cut_into_slices(source, output, file.card.task)
    source.require_lasting()  # labels point to their images
    images = Pool.open(source, file.card.task)
    for message in images.notes:
        warn(message)
    manifest = images.dataset.manifest
    is_true = images.dataset.is_labeled and not manifest.model and manifest.task == file.card.task
    has_confidence = bool(config.confidence_scale) and not kind.has_boxes
    images.has_truth = is_true and classes_match(manifest.classes, file.card.classes)
    job = LabelsRecord(
        model=file.location.url,
        model_digest=file.digest,
        task=file.card.task,
        classes=file.card.classes,
        parts=[*kind.inputs, kind.target, *["confidence"] * has_confidence, *["truth"] * images.has_truth],
        config=config.used_by("label"),
        defining=config.defining("label") | {"whether the pool has true labels": images.has_truth},
        views=config.views(file.card),
        pool=images.location.url,
        pool_images=len(images),
    )
    work: Work[Todo] = Work(
        "Labelling",
        partial(make_labeler, file, config.for_images(min(len(images), limit or len(images))), output, job),
        [],
        lambda todo: todo.images,
        files=[file.location, images.some_file()],
        load=images.unit,
        name=partial(_describe, images),
        network=config,
    )
    if dry_run:
        work.units = list(images.todo(_finished(output, job), limit, relocate=False))
        return estimate(work, images, workers) | timing(began)

    with claimed(output) as claim:
        finished = _finished(output, job)
        work.units, work.files = list(images.todo(finished, limit)), [*work.files, claim.file]
        job.save(output)
        if reference := file.reference:
            reference.save(output, file.digest)
        finished.clear_the_rest()
        total, todo = min(len(images), limit or len(images)), sum(unit.images for unit in work.units)
        skipped = {}
        try:
            for _, outcome in run_units(work, workers, claim, total - todo):
                skipped |= outcome
                check_bad_share(skipped, total, config.max_bad)
        except SetAsideError:
            _publish(output, job, total, config.max_bad)
            raise
        finished = _publish(output, job, total, config.max_bad)
    result = {"location": output.url, "model": job.model, "images": finished.images, **skipped_fields(finished.skipped)}
    return result | {"shards": len(finished.notes), "resumed_from": total - todo} | timing(began, todo)


def _warn_if_unfinished(folder: Location) -> None:
    run, state = RunRecord.find(folder), RunState.find(folder)
    if run and state and state.step < (steps := run.config["steps"]):
        warn(f"{folder} has done {state.step:,} of its {steps:,} steps. Its later weights will need another output.")


def _publish(output: Location, job: LabelsRecord, total: int, max_bad: float) -> Finished:
    finished = Finished.read(output, job)
    check_bad_share(finished.skipped, max(total, finished.images), max_bad)
    if finished.images:
        finished.commit()
    return finished


def _cut_into_slices(volumes: Location, output: Location, task: str) -> Location:
    """Labels point to their images, and a slice has no bytes of its own in a compressed volume."""
    slices = output / SLICES
    if not (LabelsRecord.find(output) or Manifest.find(slices) or Packing.find(slices)):
        require_empty(output, "labels")
    pack(volumes, slices, task=task, unlabeled=True)
    return slices


def make_labeler(*arguments: Any) -> Any:
    from ..pipeline.workers import Labeler  # on the worker, so that a driver of actors need not load torch

    return Labeler(*arguments)


def _finished(output: Location, job: LabelsRecord) -> Finished:
    """What the output holds already. Labels that hold nothing yet bind no setting."""
    saved = LabelsRecord.find(output)
    if saved is None:
        if job.pool != (output / SLICES).url:
            require_empty(output, "labels")
        return Finished(output, job, {})
    finished, digest = Finished.read(output, saved), "the digest of the model's weights"
    if finished.notes:
        require_same(output, saved.defining | {digest: saved.model_digest}, job.defining | {digest: job.model_digest})
    return Finished(output, job, finished.notes)


def _describe(pool: Pool, todo: Todo) -> str:
    first = pool.unit(todo).rows[0]
    return f"{todo.images} images from {first.name} on, in {first.spans['image'].file}"
