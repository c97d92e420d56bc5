"""`labelmill inspect`."""

from dataclasses import asdict

from ..pipeline.model_files import ModelFile
from ..storage.claims import running_job
from ..storage.dataset import Dataset, Manifest
from ..storage.errors import DamagedError, UserError, listed
from ..storage.generations import Packing
from ..storage.labels import Finished, LabelsRecord
from ..storage.location import Location, Where
from ..storage.runs import BASELINE, Rounds, RunRecord, RunState, file_digest
from ..storage.sweeps import SweepRecord
from ..storage.targets import IGNORED
from .console import Result, skipped_fields
from .forecasting import describe_sweep
from .run_results import describe_classes, describe_gain, describe_rounds, describe_run, finished_run


def inspect(location: Where, *, verify: bool = False) -> Result:
    """Summarise a data set, a run, a sweep, labels or a weights file. With `verify`, raise if a byte is wrong."""
    root = Location.of(location)
    problems: list[str] = []
    job = _describe_job(root)
    if run := RunRecord.find(root):
        state = RunState.find(root) or RunState()
        result = {"kind": "run"} | describe_run(root, run, state) | {"classes": describe_classes(root, run, state)}
        if baseline := finished_run(root / BASELINE):
            result |= describe_gain(result, baseline)
        problems = _damaged_checkpoints(root) if verify else []
    elif rounds := Rounds.find(root):
        result = {"kind": "rounds"} | describe_rounds(root, rounds)
        runs = (root / Rounds.run(number) for number in range(rounds.rounds + 1) if verify)
        problems = [problem for run in runs for problem in _damaged_checkpoints(run)]
    elif sweep := SweepRecord.find(root):
        result = {"kind": "sweep"} | describe_sweep(root, sweep)
        folders = (SweepRecord.folder(size, seed) for size in sweep.sizes for seed in sweep.seeds if verify)
        problems = [problem for folder in folders for problem in _damaged_checkpoints(root / folder / "run")]
    elif root.is_file():
        model = ModelFile.open(root)
        return {"kind": "weights", "digest": model.digest} | asdict(model.card)
    else:
        labels, manifest = LabelsRecord.find(root), Manifest.find(root)
        if not labels and not manifest:
            if job:
                return {"location": root.url} | job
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
    return result | job | ({"verified": True} if verify else {})


def _damaged_checkpoints(run: Location) -> list[str]:
    files = {run / checkpoint.file: checkpoint.digest for checkpoint in (RunState.find(run) or RunState()).checkpoints}
    wrong = (file for file, digest in files.items() if not file.is_file() or file_digest(file) != digest)
    return [f"{file} is missing or fails its checksum" for file in wrong]


def _describe_job(root: Location) -> Result:
    """The job that is writing an output now, wherever it runs."""
    job = running_job(root)
    if job is None:
        return {}
    left = round((job.total - job.done) / job.per_second) if job.per_second > 0 else None
    return {
        "running": {"activity": job.activity.lower(), "done": job.done, "of": job.total, "host": job.host},
        "seconds_left": left,
    }


def describe_dataset(dataset: Dataset) -> Result:
    manifest = dataset.manifest
    kind, ignored = manifest.kind, manifest.counts.get(IGNORED, 0)
    pixels = max(1, sum(manifest.counts.values()) - ignored)
    foreign = {Location(name).parent.url for name in manifest.shards if not name.startswith("shards/")}
    return {
        "location": dataset.location.url,
        "task": manifest.task,
        "labeled": dataset.is_labeled,
        "images": manifest.images,
        **skipped_fields(manifest.skipped),
        "shards": len(manifest.indexes),
        "bytes": sum(manifest.shards.values()),
        "images_lie_in": sorted(foreign),
        "generation": manifest.generation,
        "sides": dict(zip(("shortest", "longest"), manifest.sides, strict=True)),
        "ignored_percent": 100 * ignored / (pixels + ignored) if "mask" in manifest.parts else None,
        "classes": [
            {"id": number, "class": name, kind.units: count, "percent": 100 * count / pixels}
            for number, name in enumerate(manifest.classes)
            for count in [manifest.counts.get(number, 0)]
        ],
    }


def _describe_labels(root: Location, job: LabelsRecord) -> Result:
    finished = Finished.read(root, job)
    return {
        "location": root.url,
        "images": finished.images,
        "model": job.model,
        "pool": job.pool,
        "pool_images": job.pool_images,
        "complete": finished.is_complete,
        "config": job.config,
    }
