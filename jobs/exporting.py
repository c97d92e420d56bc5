"""`labelmill export`."""

import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from ..pipeline.model_files import ModelFile
from ..pipeline.statistics import threshold_bin
from ..storage.ahead import map_ahead
from ..storage.claims import Claim, claimed
from ..storage.compute import pc
from ..storage.dataset import Dataset, Manifest
from ..storage.errors import UserError, listed, unknown
from ..storage.exports import FORMATS, Exporter, ExportUnit, file_names, plain_file_names
from ..storage.labels import Finished, LabelsRecord
from ..storage.location import Location, Where, is_partial
from ..storage.readings import Reading
from ..storage.runs import file_digest
from ..storage.sources.cityscapes import LABEL_IDS
from ..storage.volume_exports import VolumeExporter, VolumeUnit, volume_units
from .cluster import check_worker_count
from .console import Result, timing, warn
from .dispatch import run_units
from .statistics import incompleteness, thresholds_for
from .work import Work


def export(
    source: Where,
    dest: Where,
    *,
    format: str | None = None,
    threshold: float | None = None,
    precision: float | None = None,
    val: Where | None = None,
    workers: int | None = None,
) -> Result:
    """Write labels, or a model, in a form that other tools read. No file that exists is ever changed."""
    began, form, target = time.monotonic(), format and format.lower(), Location.of(dest)
    check_worker_count(workers)
    if val is not None and precision is None:
        raise UserError("--val vouches for a --precision. Give that too, or leave it out.")
    if form == "onnx":
        if threshold is not None or precision is not None:
            raise UserError("--threshold applies to labels. Compare the ONNX model's `confidence` output instead.")
        return _export_onnx(ModelFile.open(source), target) | timing(began)
    if form and form not in (known := [*FORMATS, "nifti", "onnx"]):
        raise unknown("format", form, known)
    if threshold is not None and precision is not None:
        raise UserError("--precision chooses a threshold for each class. Give it or --threshold, not both.")

    dataset = Dataset.open(source)
    manifest, form = dataset.manifest, form or dataset.manifest.kind.formats[0]
    if threshold is None and form == "overlay" and manifest.kind.has_boxes and manifest.model:
        threshold = manifest.kind.threshold  # or the faint boxes would hide the image
    least = threshold_bin(threshold or 0) if precision is None else thresholds_for(dataset.location, precision, val)
    _check(dataset, form, bool(least))
    if job := LabelsRecord.find(dataset.location):
        for caveat in incompleteness(Finished.read(dataset.location, job)):
            warn(caveat)
    parts = [
        manifest.kind.target,
        *["confidence"] * ("confidence" in manifest.parts and (bool(least) or form == "csv")),
    ]
    if form == "nifti":
        found = _export_volumes(dataset, VolumeExporter(dataset.location, target, least), [*parts, "volume"], workers)
    else:
        own = FORMATS[form]
        if own.document and not target.name.lower().endswith(f".{own.file.partition('.')[2]}"):
            target = target / own.file
        reading, parts = (
            Reading(manifest.kind, manifest.classes, least),
            [*manifest.kind.inputs * own.shows_image, *parts],
        )
        exporter = Exporter(dataset.location, target.parent if own.document else target, form, reading, parts)
        found = _export_images(dataset, exporter, target, workers)
    result = {"location": target.url, "format": form, "images": len(dataset), "resumed_from": found}
    return result | timing(began, len(dataset) - found)


def _export_volumes(dataset: Dataset, exporter: VolumeExporter, parts: list[str], workers: int | None) -> int:
    def loaded(unit: VolumeUnit) -> Any:
        return unit.file, [row for _, row in dataset.rows(unit.rows, parts)]

    with claimed(exporter.dest) as claim:
        files = [claim.file, dataset.location / Manifest.FILE]
        work = Work(
            "Exporting", lambda: exporter, list(volume_units(dataset)), lambda unit: len(unit.rows), files, loaded
        )
        return sum(found for _, found in run_units(work, workers, claim))


def _export_images(dataset: Dataset, exporter: Exporter, target: Location, workers: int | None) -> int:
    """The markers of finished units lie in a hidden folder that is named after the inputs and removed at the end."""
    document = FORMATS[exporter.form].document
    inputs = (dataset.manifest.fingerprint, exporter.form, exporter.reading.least, target.name)
    scratch = exporter.dest / f".labelmill-{xxh3_64_hexdigest(repr(inputs).encode())}"
    markers = [scratch / f"{piece}.jsonl" for piece in range(len(dataset.pieces))]
    with claimed(scratch if document else exporter.dest) as claim:
        found = _export_pieces(dataset, exporter, markers, workers, claim)
        is_new = not document or _write_new(target, document(dataset, markers))
        list(map_ahead(Location.delete, markers, scratch.threads))
    scratch.remove_if_empty()
    if not is_new:
        raise _taken(target)
    return found


def _export_pieces(
    dataset: Dataset, exporter: Exporter, markers: list[Location], workers: int | None, claim: Claim
) -> int:
    """Returns how many images were found done."""
    form, spans = FORMATS[exporter.form], list(starmap(slice, pairwise(dataset.starts)))
    names, exists = (pa.array([]), np.ones(0, bool)) if form.document else _targets(dataset, exporter.dest, form.file)
    marked = {file.name for file in markers[0].parent.walk()}
    todo = [n for n, marker in enumerate(markers) if marker.name not in marked or not exists[spans[n]].all()]

    def size(piece: int) -> int:
        return spans[piece].stop - spans[piece].start

    def unit(piece: int) -> ExportUnit:
        targets = zip(names[spans[piece]].to_pylist(), exists[spans[piece]].tolist(), strict=True)
        return ExportUnit(markers[piece], dataset.location / dataset.pieces[piece], list(targets))

    found, files = len(dataset) - sum(map(size, todo)), [claim.file, dataset.location / Manifest.FILE]
    work = Work("Exporting", lambda: exporter, todo, size, files, unit)
    return found + sum(own for _, own in run_units(work, workers, claim, found))


def _targets(dataset: Dataset, dest: Location, suffix: str) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Each image's file name, and whether the destination has such a file."""
    names = pa.concat_tables(dataset.tables(["name"]))["name"]
    existing = pa.array((file.name for file in dest.walk()), pa.string())
    for name in filter(is_partial, existing.filter(pc.ends_with(existing, ".partial")).to_pylist()):
        (dest / name).delete()
    targets, plain = file_names(names, suffix), plain_file_names(names, suffix)
    if stale := plain.filter(
        pc.and_not(pc.is_in(plain, existing), pc.is_in(plain, targets.combine_chunks()))
    ).to_pylist():
        raise UserError(f"{dest / stale[0]} exists, and several images now share that name. Export to a new folder.")
    return targets, pc.is_in(targets, existing).to_numpy()


def _check(dataset: Dataset, form: str, has_threshold: bool) -> None:
    manifest = dataset.manifest
    if not dataset.is_labeled:
        raise UserError(f"{dataset.location} has no labels. Give those of `label`, or a labelled data set.")
    if form not in manifest.kind.formats:
        raise UserError(f"--format {form} is not for {manifest.task}. Choose from: {listed(manifest.kind.formats)}.")
    if has_threshold and not manifest.has_confidence:
        raise UserError(f"--threshold needs confidence maps, and {dataset.location} has none. Leave it out.")
    if form == "cityscapes" and len(manifest.classes) != len(LABEL_IDS):
        raise UserError(
            f"--format cityscapes needs its 19 classes, and {dataset.location} has {len(manifest.classes)}."
        )


def _export_onnx(model: ModelFile, target: Location) -> Result:
    if not target.name.lower().endswith(".onnx"):
        target = target / "model.onnx"
    try:
        from ..pipeline.onnx_model import onnx_model
    except ModuleNotFoundError as error:
        raise UserError(f"ONNX export needs {error.name}. Install the extra `onnx`: pip install '.[onnx]'.") from error
    if not _write_new(target, [onnx_model(model)]):
        raise _taken(target)
    return {"location": target.url, "format": "onnx", "model": model.location.url}


def _write_new(target: Location, pieces: Iterable[bytes]) -> bool:
    """Returns False, and changes nothing, if the file exists with other contents."""
    with suppress(FileExistsError), target.writing() as path:
        with path.open("wb") as sink:
            sink.writelines(pieces)
        if target.is_file() and file_digest(target) != file_digest(Location(str(path))):
            raise FileExistsError
        return True
    return False


def _taken(target: Location) -> UserError:
    return UserError(f"{target} exists with other contents, and is never overwritten. Name a new file.")
