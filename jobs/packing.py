"""`labelmill pack`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from ..storage.claims import Claim, claimed
from ..storage.dataset import Dataset, Manifest
from ..storage.errors import MAX_BAD, UserError, check_bad_share, unknown
from ..storage.generations import Generation, Planned
from ..storage.labels import LabelsRecord
from ..storage.location import Location, Where
from ..storage.sources import open_source
from ..storage.sources.source import Request
from ..storage.tasks import KINDS
from .cluster import check_worker_count
from .console import Result, note, timing, warn
from .dispatch import run_units
from .inspection import describe_dataset
from .work import Work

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
    if (task := task.lower()) not in KINDS:
        raise unknown("task", task, KINDS)
    if shard_size is not None and not 0 < shard_size < 1_000_000:
        raise UserError(f"--shard-size {shard_size} is out of range. Give 1 to 999,999 images.")
    if not 0 <= max_bad <= 1:
        raise UserError(f"--max-bad {max_bad:g} is not a share. Give 0 to 1, as in 0.1.")
    request = Request(
        *(None if where is None else Location.of(where) for where in (masks, list, classes)),
        split=split,
        ignore=[str(value) for value in ([ignore] if isinstance(ignore, int | str) else ignore)],
        maps=_mappings(map),
        unlabeled=unlabeled,
    )
    root, found = Location.of(dataset), open_source(Location.of(source), request, task)
    found.stays_in_place &= not copy
    if found.stays_in_place:
        Location.of(source).require_lasting()
    for message in found.notes:
        warn(message)

    with claimed(root) as claim:
        generation = Generation(root, found, task, shard_size)
        manifest, todo = generation.before, 0
        try:
            if generation.shards:
                todo = _pack_shards(generation, workers, claim)
                manifest, skipped = generation.gather()
                check_bad_share(skipped, found.count, max_bad, "--max-bad")
                manifest = generation.commit(manifest)
        except UserError:
            generation.abandon()
            raise
    if (
        found.is_labeled
        and len(manifest.present_classes) == 1
        and (len(manifest.classes) > 1 or task == "classification")
    ):
        warn(f"The labels show only {manifest.classes[manifest.present_classes[0]]}. Check how they were saved.")
    packed = Dataset(root, manifest)
    if found.stays_in_place:
        note(f"The images are indexed where they lie, so keep the tars of {source}. --copy packs a copy instead.")
    for other in _neighbours(root):
        with suppress(OSError, UserError):  # another data set's damage is no concern of this command
            _warn_of_overlap(packed, other)
    summary = describe_dataset(packed)
    return {"format": found.format} | summary | {"resumed_from": found.count - todo} | timing(began, todo)


def _mappings(given: Mapping[int | str, int | str] | Sequence[str]) -> Sequence[str]:
    if isinstance(given, Mapping):
        return [f"{old}={new}" for old, new in given.items()]
    return [given] if isinstance(given, str) else given


def _pack_shards(generation: Generation, workers: int | None, claim: Claim) -> int:
    """Returns how many images were still to do."""
    shards, packer = generation.start(), generation.packer

    def name(shard: Planned) -> str:
        return f"the one from {generation.plan_of(shard).entries[0].name} on"

    images = (entry.image for entry in generation.plan_of(generation.shards[0]).entries)
    files = [claim.file, Location(max(images, key=lambda file: file.size).url)]  # which is no link to nowhere
    work = Work("Packing", lambda: packer, shards, lambda shard: shard.images, files, generation.plan_of, name)
    done = generation.source.count - sum(shard.images for shard in shards)
    return sum(shard.images for shard, _ in run_units(work, workers, claim, done))


def _warn_of_overlap(dataset: Dataset, other: Dataset) -> None:
    """Two pools may share images freely. A labelled set might be used for validation."""
    small, large = sorted((dataset, other), key=len)
    if (small.is_labeled or large.is_labeled) and len(rows := large.rows_also_in(small)):
        warn(
            f"{len(rows)} images of {large.location} also appear in {small.location}, such as "
            f"{large.name_of(int(rows[0]))}. If one is a run's validation set, they are left out of its training."
        )


def _neighbours(root: Location) -> Iterator[Dataset]:
    """The data sets in the same folder, among which a validation set and its training data usually are."""
    with suppress(OSError):  # the user may be allowed the data set's own prefix alone
        for folder in root.parent.folders()[:MOST_NEIGHBOURS]:
            with suppress(OSError, UserError):
                if folder != root and (manifest := Manifest.find(folder)) and not LabelsRecord.find(folder):
                    yield Dataset(folder, manifest)
