"""`labelmill pack`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from ..storage.dataset import Dataset, Manifest
from ..storage.errors import MAX_BAD, UserError, check_bad_share, unknown
from ..storage.labels import LabelsRecord
from ..storage.location import Location, Where
from ..storage.packing import Generation
from ..storage.sources import open_source
from ..storage.sources.source import Request
from .actors import SetAside, Work, run_units
from .cluster import check_worker_count
from .console import Result, note, progress, timing, warn
from .inspection import describe_dataset, warn_of_overlap

TASKS = ("segmentation",)
MOST_NEIGHBOURS = 100


def pack(
    source: Where,
    dataset: Where,
    *,
    masks: Where | None = None,
    list: Where | None = None,
    classes: Where | None = None,
    split: str | None = None,
    ignore: int | Sequence[int | str] = (),
    map: Mapping[int | str, int | str] | Sequence[str] = (),
    unlabeled: bool = False,
    copy: bool = False,
    task: str = "segmentation",
    shard_size: int | None = None,
    max_bad: float = MAX_BAD,
    workers: int | None = None,
) -> Result:
    """Pack a source into a data set. Running it again continues, and adds the images that are new."""
    began = time.monotonic()
    check_worker_count(workers)
    if task not in TASKS:
        raise unknown("task", task, TASKS)
    if shard_size is not None and not 0 < shard_size < 1_000_000:
        raise UserError(f"--shard-size {shard_size} is out of range. Give 1 to 999,999 images.")
    request = Request(
        *(None if where is None else Location.of(where) for where in (masks, list, classes)),
        split=split,
        ignore=[str(value) for value in ([ignore] if isinstance(ignore, int | str) else ignore)],
        maps=[f"{old}={new}" for old, new in map.items()] if isinstance(map, Mapping) else map,
        unlabeled=unlabeled,
    )
    root, found = Location.of(dataset), open_source(Location.of(source), request)
    found.stays_in_place &= not copy
    for message in found.notes:
        warn(message)

    generation = Generation(root, found, task, shard_size)
    manifest, todo = generation.before, 0
    try:
        if generation.plans:
            todo = _pack_shards(generation, workers)
            manifest, index = generation.gather()
            names = {entry.name for entry in found.entries}
            bad = {name: reason for name, reason in manifest.skipped.items() if name in names}
            check_bad_share(bad, len(names), max_bad, "--max-bad")
            manifest = generation.commit(manifest, index)
    except UserError:
        generation.abandon()
        raise
    packed = Dataset(root, manifest)
    if found.stays_in_place:
        note(f"The images are indexed where they lie, so keep the tars of {source}. --copy packs a copy instead.")
    for other in _neighbours(root):
        warn_of_overlap(packed, other)
    summary = describe_dataset(packed)
    return {"format": found.format} | summary | {"resumed_from": len(found.entries) - todo} | timing(began, todo)


def _pack_shards(generation: Generation, workers: int | None) -> int:
    """Returns how many images were still to do."""
    plans, packer, source = generation.start(), generation.packer, generation.source
    todo = sum(len(plan.entries) for plan in plans)
    work = Work(lambda: packer, plans, lambda plan: len(plan.entries), seconds_each=3e-3 if source.is_labeled else 1e-4)
    done = len(source.entries) - todo
    with progress("Packing", len(source.entries), done) as bar:
        for plan, outcome in run_units(work, workers, bar, done):
            if isinstance(outcome, SetAside):
                raise UserError(f"The shard that starts at {plan.entries[0].name} failed: {outcome.reason}.")
    return todo


def _neighbours(root: Location) -> Iterator[Dataset]:
    """The data sets in the same folder, among which a validation set and its training data usually are."""
    with suppress(OSError):  # the user may be allowed the data set's own prefix alone
        for folder in root.parent.folders()[:MOST_NEIGHBOURS]:
            with suppress(OSError, UserError):
                if folder != root and (manifest := Manifest.find(folder)) and not LabelsRecord.find(folder):
                    neighbour = Dataset(folder, manifest)
                    if len(neighbour.index):
                        yield neighbour
