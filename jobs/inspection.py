"""`labelmill inspect`."""

from dataclasses import asdict

from ..pipeline.model_files import ModelFile
from ..storage.compute import pc
from ..storage.dataset import Dataset, Manifest
from ..storage.errors import DamagedError, UserError, listed
from ..storage.labels import Finished, LabelsRecord
from ..storage.location import Location, Where
from ..storage.packing import Packing
from ..storage.runs import RunRecord, RunState, file_digest
from .console import Result, skipped_fields, warn


def inspect(location: Where, *, verify: bool = False) -> Result:
    """Summarise a data set, a run, labels or a weights file. With `verify`, raise if any stored byte is wrong."""
    root = Location.of(location)
    problems: list[str] = []
    if run := RunRecord.find(root):
        state = RunState.find(root) or RunState()
        result = {"kind": "run"} | describe_run(root, run, state)
        for checkpoint in state.checkpoints if verify else ():
            file = root / checkpoint.file
            if not file.is_file() or file_digest(file) != checkpoint.digest:
                problems.append(f"{file} is missing or fails its checksum")
    elif root.is_file():
        model = ModelFile.open(root)
        return {"kind": "weights", "digest": model.digest} | asdict(model.card)
    else:
        labels, manifest = LabelsRecord.find(root), Manifest.find(root)
        if not labels and not manifest:
            if Packing.find(root):
                raise UserError(f"{root} is only partly packed. Run its `labelmill pack` again to finish it.")
            raise UserError(f"{root} is not a data set, a run or labels. Check the path.")
        result = {"kind": "labels" if labels else "dataset"}
        if manifest:
            result |= describe_dataset(Dataset(root, manifest))
            problems = Dataset(root, manifest).verify() if verify else []
        if labels:
            result |= _describe_labels(root, labels)
    if problems:
        raise DamagedError(f"{root} is damaged: {listed(problems, 20)}. Restore those files, or make it again.")
    return result | ({"verified": True} if verify else {})


def describe_dataset(dataset: Dataset) -> Result:
    manifest, index = dataset.manifest, dataset.index
    pixels = max(1, sum(manifest.class_pixels))
    sides = {side: pc.min_max(index[side]).as_py() for side in ("width", "height")}
    return {
        "location": dataset.location.url,
        "task": manifest.task,
        "labeled": dataset.is_labeled,
        "images": manifest.images,
        **skipped_fields(manifest.skipped),
        "shards": len(manifest.shards),
        "bytes": sum(manifest.shards.values()),
        "images_lie_in": sorted(
            {Location(name).parent.url for name in manifest.shards if not name.startswith("shards/")}
        ),
        "generation": manifest.generation,
        **sides,
        "ignored_percent": 100 * manifest.ignored_pixels / (pixels + manifest.ignored_pixels)
        if dataset.is_labeled
        else None,
        "classes": [
            {"id": number, "class": name, "pixels": count, "percent": 100 * count / pixels}
            for number, (name, count) in enumerate(zip(manifest.classes, manifest.class_pixels, strict=True))
        ],
    }


def warn_of_overlap(dataset: Dataset, other: Dataset) -> None:
    """Two pools may share images freely. A labelled set might be used for validation."""
    if dataset.is_labeled or other.is_labeled:
        shared = dataset.index["name"].filter(
            pc.is_in(dataset.index["image_checksum"], other.index["image_checksum"].combine_chunks())
        )
        if len(shared):
            warn(
                f"{len(shared)} images of {dataset.location} also appear in {other.location}, such as {shared[0]}. "
                "If one is a validation set and the other is trained on, its scores will be too high."
            )


def describe_run(root: Location, run: RunRecord, state: RunState) -> Result:
    best = state.best
    return {
        "location": root.url,
        **{key: run.config[key] for key in ("method", "encoder", "crop", "batch")},
        "precision": state.precision,
        "steps": state.step,
        "planned_steps": run.config["steps"],
        "labeled_images": {"seen": state.labeled_seen, "of": run.labeled.images},
        "unlabeled_images": {"seen": state.unlabeled_seen, "of": sum(pool.images for pool in run.unlabeled)},
        **skipped_fields(state.skipped),
        "last_miou": {score.role: score.score for score in state.latest},
        "best": best and {"role": best.role, "step": best.step},
        "miou": best and best.score,
        "training_seconds": round(state.seconds, 3),
        "config": run.config,
    }


def _describe_labels(root: Location, job: LabelsRecord) -> Result:
    finished = Finished.read(root, job, ["name"])
    return {
        "location": root.url,
        "images": finished.images,
        "model": job.model,
        "pool": job.pool,
        "pool_images": job.pool_images,
        "complete": finished.is_complete,
        "config": job.config,
    }
