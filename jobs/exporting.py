"""`labelmill export`."""

import time
from pathlib import Path

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from ..pipeline.model_files import ModelFile
from ..pipeline.statistics import threshold_bin
from ..storage.compute import pc
from ..storage.dataset import Dataset
from ..storage.errors import DamagedError, UserError, listed, unknown
from ..storage.exports import FORMATS, Exporter, ExportUnit, coco_document, file_names
from ..storage.labels import Finished, LabelsRecord
from ..storage.location import Location, Where, is_partial
from ..storage.runs import file_digest
from ..storage.sources.cityscapes import LABEL_IDS
from .actors import SetAside, Work, run_units
from .cluster import check_worker_count
from .console import Result, progress, timing, warn

UNIT_IMAGES = 1000


def export(
    source: Where, dest: Where, *, format: str = "png", threshold: float | None = None, workers: int | None = None
) -> Result:
    """Write masks, or a model, in a form that other tools read. No file that exists is ever changed."""
    began, form, target = time.monotonic(), format.lower(), Location.of(dest)
    check_worker_count(workers)
    if form == "onnx":
        if threshold is not None:
            raise UserError("--threshold applies to labels. Compare the ONNX model's `confidence` output instead.")
        return _export_onnx(ModelFile.open(source), target) | {"seconds": timing(began, 0)["seconds"]}
    if form not in FORMATS:
        raise unknown("format", format, [*FORMATS, "onnx"])

    dataset, suffix = Dataset.open(source), FORMATS[form].suffix
    if not suffix and not target.name.lower().endswith(".json"):
        target = target / "annotations.json"
    folder = target if suffix else target.parent
    exporter = Exporter(dataset.location, folder, form, threshold_bin(threshold or 0))
    _check(dataset, exporter)
    job = LabelsRecord.find(dataset.location)
    if job and not Finished.read(dataset.location, job, ["name"]).is_complete:
        warn(f"{dataset.location} is incomplete: it holds {len(dataset)} of its pool's {job.pool_images} images.")

    # The markers of finished units lie in a hidden folder that is named after the inputs and removed at the end.
    inputs = (dataset.manifest.fingerprint, form, exporter.least_confidence, target.name)
    scratch = folder / f".labelmill-{xxh3_64_hexdigest(repr(inputs).encode())}"
    index = dataset.index
    existing = [file.name for file in folder.files()] if suffix else []
    if suffix:
        names = file_names(index["name"], suffix)
        exists = pc.is_in(pc.utf8_lower(names), pa.array([name.lower() for name in existing], pa.string()))
        index = index.append_column("target", names).append_column("target_exists", exists)
    units = [ExportUnit(scratch / str(n), index[n : n + UNIT_IMAGES]) for n in range(0, len(index), UNIT_IMAGES)]
    marked = {file.name for file in scratch.files()}
    todo = [u for u in units if u.marker.name not in marked or (suffix and not pc.all(u.rows["target_exists"]).as_py())]

    found = len(index) - sum(len(unit.rows) for unit in todo)
    work = Work(lambda: exporter, todo, lambda unit: len(unit.rows), seconds_each=5e-3 if exporter.is_slow else 2e-4)
    with progress("Exporting", len(index), found) as bar:
        outcomes = [outcome for _, outcome in run_units(work, workers, bar, found)]
    if damaged := [outcome.reason for outcome in outcomes if isinstance(outcome, SetAside)]:
        raise DamagedError(f"Some masks could not be read: {listed(damaged)}. Restore those files and run this again.")
    try:
        if not suffix:
            description = "Model-labelled with Labelmill" if job else "Exported by Labelmill"
            with target.writing() as path, path.open("w") as sink:
                sink.writelines(coco_document(units, dataset.manifest.classes, description))
                sink.flush()
                _require_new(target, path)
    finally:
        scratch.delete_folder()
    for name in existing:
        if is_partial(name):
            (folder / name).delete()
    found += sum(outcomes)
    result = {"location": target.url, "format": form, "images": len(index), "resumed_from": found}
    return result | timing(began, len(index) - found)


def _check(dataset: Dataset, exporter: Exporter) -> None:
    manifest = dataset.manifest
    if "mask" not in manifest.parts:
        raise UserError(f"{dataset.location} has no masks. Give labels, or a data set that was packed with masks.")
    if not set(exporter.parts) <= set(manifest.parts):
        raise UserError(f"--threshold needs confidence maps, and {dataset.location} has none. Leave it out.")
    if exporter.form == "cityscapes" and len(manifest.classes) != len(LABEL_IDS):
        raise UserError(
            f"--format cityscapes needs its 19 classes, and {dataset.location} has {len(manifest.classes)}."
        )


def _export_onnx(model: ModelFile, target: Location) -> Result:
    if not target.name.lower().endswith(".onnx"):
        target = target / "model.onnx"
    try:
        from ..pipeline.segmentation.onnx_model import onnx_model
    except ModuleNotFoundError as error:
        raise UserError(f"ONNX export needs {error.name}. Install the extra `onnx`: pip install '.[onnx]'.") from error
    with target.writing() as path:
        path.write_bytes(onnx_model(model))
        _require_new(target, path)
    return {"location": target.url, "format": "onnx", "model": model.location.url}


def _require_new(target: Location, written: Path) -> None:
    if target.is_file() and file_digest(target) != file_digest(Location(str(written))):
        raise UserError(f"{target} exists with other contents, and is never overwritten. Name a new file.")
