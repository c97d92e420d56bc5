"""Adding a source's new images to a data set: planning their shards, and committing them as a generation."""

import pickle
import re
import tempfile
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from .ahead import map_ahead
from .dataset import Dataset, Manifest
from .documents import Document, read_notes, require_empty, require_same
from .errors import UserError, listed
from .index import HashLookup, Row, index_file, name_hashes
from .location import Location
from .packing import ShardPacker, ShardPlan
from .shards import checksum, default_shard_size, shard_file
from .sources.archives import File
from .sources.source import Entry, Source
from .targets import IGNORE, IGNORED, numbered_classes
from .tasks import KINDS
from .volumes import slice_name

SHARD_BYTES = 1 << 30
USUAL_SLICES = 32  # in a volume


class Packing(Document):
    """Marks a folder as ours until its first manifest exists. It binds no setting."""

    FILE = "packing.json"
    FORMAT = "labelmill-packing"


class Planned(NamedTuple):
    """A shard whose plan waits in a temporary file."""

    number: int
    images: int
    digest: str
    offset: int


class Generation:
    def __init__(self, root: Location, source: Source, task: str, shard_size: int | None) -> None:
        self.root, self.source = root, source
        self._kind = kind = KINDS[task]
        parts = [*kind.inputs, *[kind.target] * source.is_labeled]
        self.before = Manifest.find(root) or Manifest(task=task, parts=parts, classes=source.classes)
        require_same(root, self.before.model_dump(), {"task": task})
        if (kind.target in self.before.parts) != source.is_labeled:
            has, lacks = ("This source", root) if source.is_labeled else (root, "this source")
            raise UserError(f"{has} has labels, and {lacks} has none. Keep them in data sets of their own.")
        require_same(
            root, self.before.model_dump(), {"parts": parts} | ({"classes": source.classes} if source.classes else {})
        )
        if not self.before.generation and not Packing.find(root):
            require_empty(root, "data set")
        self.packer = ShardPacker(root, kind, parts, source.rule, source.stays_in_place)
        self._retried: set[str] = set()
        self._plans = tempfile.TemporaryFile()  # noqa: SIM115
        each = USUAL_SLICES if kind.has_volumes else 1
        self.shards = list(self._plan(shard_size or default_shard_size(source.count * each) // each))

    def start(self) -> list[Planned]:
        """Mark the folder as ours. Returns the shards that no earlier attempt finished."""
        if not self.before.generation:
            Packing().save(self.root)
        sizes = {file.name: file.size for file in self.root.walk()}

        def is_to_do(shard: Planned) -> bool:
            if index_file(shard.number) in sizes:
                notes = read_notes(self.root / index_file(shard.number))
                if (notes["inputs"], notes["bytes"]) == (shard.digest, sizes.get(shard_file(shard.number))):
                    return False
                (self.root / index_file(shard.number)).delete()
            return True

        return [
            shard
            for shard, todo in zip(self.shards, map_ahead(is_to_do, self.shards, self.root.threads), strict=True)
            if todo
        ]

    def plan_of(self, shard: Planned) -> ShardPlan:
        self._plans.seek(shard.offset)
        names, images, annotations, afters, stamps = pickle.load(self._plans)  # our own unnamed file
        entries = list(map(Entry, names, map(File._make, images), annotations, afters))
        return ShardPlan(shard.number, entries, stamps, shard.digest)

    def abandon(self) -> None:
        """After a refusal, leave the folder as it was unless a finished shard is worth keeping."""
        if not self.before.generation and not (self.root / "shards").files():
            (self.root / Packing.FILE).delete()
            (self.root / "shards").remove_if_empty()

    def gather(self) -> tuple[Manifest, dict[str, str]]:
        """The next manifest, and the images of this source that it lacks."""
        manifest, added = self.before.model_copy(deep=True), Manifest(task="", parts=[])
        skipped, binary_masks, turned, doubtful = {}, 0, 0, []
        all_notes = map_ahead(
            lambda shard: read_notes(self.root / index_file(shard.number)), self.shards, self.root.threads
        )
        for shard, notes in zip(self.shards, all_notes, strict=True):
            manifest.add_shard(shard.number, notes)
            added.add_shard(shard.number, notes)
            skipped |= notes["skipped"]
            binary_masks += notes["binary_masks"]
            turned, doubtful = turned + notes["turned"], doubtful + notes["doubtful"]
        if turned and doubtful:
            raise UserError(
                f"{turned} labels were drawn on their images' stored pixels, before the EXIF rotation, so those of "
                f"{listed(doubtful, 1000)} probably were too, which their sizes cannot show. Remove the orientation "
                "tag from those images, as `exiftool -Orientation= FILE` does. If their labels are upright, "
                "save the images so."
            )
        manifest.skipped = {name: why for name, why in manifest.skipped.items() if name not in self._retried} | skipped
        if self.source.is_labeled and self._kind.has_masks and added.images:
            manifest.classes = self._classes(added, binary_masks)
        manifest.generation += 1
        return manifest, skipped

    def commit(self, manifest: Manifest) -> Manifest:
        """Publish the generation, unless it adds nothing, and clear away what no manifest names."""
        if manifest.images > self.before.images:
            manifest.save(self.root)
        else:
            manifest = self.before.model_copy(update={"skipped": manifest.skipped})
        named = manifest.shards | manifest.indexes
        self.root.clear(
            lambda name: name not in named and re.fullmatch(r"shards/\d{6}\.tar|index/\d{6}\.parquet", name)
        )
        (self.root / Packing.FILE).delete()
        return manifest

    def _plan(self, size: int) -> Iterator[Planned]:
        new, number = self._new_entries(), self.before.next_shard
        while True:
            entries, stamps, filled = [], [], 0
            for entry, stamp in islice(new, size):
                entries.append(entry)
                stamps.append(stamp)
                if (filled := filled + entry.image.size) >= SHARD_BYTES:
                    break
            if not entries:
                return
            names = [entry.name for entry in entries]
            self._retried.update(filter(self.before.skipped.__contains__, names))
            digest = xxh3_64_hexdigest(repr((names, stamps)).encode())
            yield Planned(number, len(entries), digest, self._plans.tell())
            # Plain tuples pickle several times faster than named ones.
            _, images, annotations, afters = zip(*entries, strict=True)
            pickle.dump((names, [image[:] for image in images], annotations, afters, stamps), self._plans)
            number += 1

    def _new_entries(self) -> Iterator[tuple[Entry, int]]:
        rule_stamp = xxh3_64_intdigest(repr((self.source.rule, self.source.stays_in_place)).encode())
        stamped = ((entry, entry.stamp(rule_stamp)) for entry in self.source.entries)
        if not self.before.generation:
            yield from stamped
            return
        dataset = Dataset(self.root, self.before)
        lookup = HashLookup(dataset.name_hashes())
        packed_stamps = dataset.column("stamp")
        while batch := list(islice(stamped, 4096)):
            names = (slice_name(entry.name) if self._kind.has_volumes else entry.name for entry, _ in batch)
            rows = lookup.rows(name_hashes(names)).tolist()
            yield from (item for item, row in zip(batch, rows, strict=True) if row < 0)
            doubted = {
                row: e for (e, stamp), row in zip(batch, rows, strict=True) if row >= 0 and stamp != packed_stamps[row]
            }
            for number, row in dataset.rows(doubted, self.before.parts):
                self._require_unchanged(doubted[number], row, dataset, number)

    def _require_unchanged(self, entry: Entry, row: Row, dataset: Dataset, number: int) -> None:
        file = row.spans["image"].file
        if not file.startswith("shards/") and not (self.source.stays_in_place and file == entry.image.url):
            raise UserError(
                f"{self.root} indexes {entry.name} where it lies in {file}, and that cannot be changed. "
                "To copy the images, or to index them in another place, pack into a new data set."
            )
        samples = [] if isinstance(outcome := self.packer.load(entry), str) else outcome
        later = range(number + 1, min(len(dataset), number + len(samples)))  # a volume's slices follow each other
        rows = [row, *(own for _, own in dataset.rows(later, self.before.parts))]
        for packed, sample in zip_longest(rows, samples[: len(rows)]):
            contents = {part: data for part, (_, data) in sample.inputs.items()} if sample else {}
            contents[self._kind.target] = sample.target.data if sample and sample.target else b""
            for part, span in packed.spans.items():
                if checksum(contents.get(part, b"")) != span.checksum:
                    raise UserError(
                        f"{self.root} already holds {entry.name} with another {part}, and packed data is never "
                        "replaced. Pack into a new data set, or rename the file if it is another image."
                    )

    def _classes(self, added: Manifest, binary_masks: int) -> list[str]:
        """The classes after adding these masks. Refuses masks whose values are most likely not class ids."""
        present, known = added.present_classes, self.before.classes
        are_named = known != numbered_classes(len(known))
        objects = sum(added.counts[value] for value in present if value)
        has_soft_edges = not are_named and added.counts.get(IGNORED, 0) > 4 * objects
        if IGNORE not in self.source.rule.values and (2 * binary_masks > added.images or has_soft_edges):
            raise UserError(
                "The masks hold mostly 0 and 255, and 255 means ignore, so the objects would never be learnt. "
                "Pass --map 255=1 to make them a class, or --ignore 255 if they are to be ignored."
            )
        if not present:
            raise UserError("Every pixel of every mask is ignored. Check --ignore and --map.")
        if present[-1] < len(known):
            return known
        if are_named:
            raise UserError(f"The new masks hold the value {present[-1]}, and {self.root} has {len(known)} classes.")
        if present[-1] > 30 + 4 * len(present):
            raise UserError(
                f"The masks hold only the values {listed(present, 10)}, which would make {present[-1] + 1} classes. "
                f"Say what they mean in a --classes file, with lines such as '{present[-1]} road'."
            )
        return numbered_classes(max(2, present[-1] + 1))
