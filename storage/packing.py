"""Writing a data set: planning its shards, packing one shard, and committing a generation."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from .ahead import REMOTE_THREADS, map_ahead
from .dataset import Dataset, Manifest
from .documents import Document, notes_of, read_table, require_empty, require_same, write_table
from .errors import BadImageError, UserError
from .images import Header, read_header
from .index import Row, fingerprint, index_table
from .location import Location, is_partial
from .masks import IGNORE, Mask, MaskRule
from .shards import Span, checksum, write_shard
from .sources.archives import File
from .sources.lists import numbered_classes
from .sources.source import Entry, MaskFile, Source

SHARD_IMAGES = 1000
SHARD_BYTES = 1 << 30
MIN_SHARDS = 16  # so that several workers can share even a small data set
MIN_SHARD_IMAGES = 32


class Packing(Document):
    """Marks a folder as ours until its first manifest exists. It binds no setting."""

    FILE = "packing.json"
    FORMAT = "labelmill-packing"


class ShardPlan(NamedTuple):
    number: int
    entries: list[Entry]
    stamps: list[int]

    @property
    def tar(self) -> str:
        return f"shards/{self.number:06d}.tar"

    @property
    def marker(self) -> str:
        return f"shards/{self.number:06d}.parquet"

    @property
    def digest(self) -> str:
        return xxh3_64_hexdigest(repr(([entry.name for entry in self.entries], self.stamps)).encode())


@dataclass(frozen=True)
class ShardPacker:
    """Packs one shard at a time, and knows nothing of the others."""

    root: Location
    parts: list[str]
    rule: MaskRule
    in_place: bool  # index the images in the tars where they lie, and the masks too if they need no change

    def __call__(self, plan: ShardPlan) -> None:
        rows, skipped, pixels = [], {}, np.zeros(256, np.int64)
        first = plan.entries[0].image
        threads = 0 if Location(first.url).is_local or not first.has_byte_range else REMOTE_THREADS
        with write_shard(self.root, plan.tar) as shard:
            loaded = map_ahead(lambda entry: load_entry(entry, self.rule), plan.entries, threads)
            for entry, stamp, outcome in zip(plan.entries, plan.stamps, loaded, strict=True):
                if isinstance(outcome, str):
                    skipped[entry.name] = outcome
                    continue
                data, header, mask = outcome
                key = f"{plan.number:06d}_{len(rows):06d}"
                spans = {
                    "image": _span(entry.image, data) if self.in_place else shard.add(f"{key}.{header.suffix}", data)
                }
                if mask:
                    stays = (
                        self.in_place
                        and mask.is_as_stored
                        and isinstance(mask_file := entry.annotation, MaskFile)
                        and mask_file.file
                    )
                    spans["mask"] = _span(stays, mask.png) if stays else shard.add(f"{key}.mask.png", mask.png)
                    pixels += mask.pixels
                rows.append(Row(key, entry.name, header.width, header.height, stamp, spans))
        files = {span.file for row in rows for span in row.spans.values()}
        sizes = {file: shard.size if file == plan.tar else Location(file).stat().size for file in sorted(files)}
        notes = {
            "inputs": plan.digest,
            "bytes": shard.size,
            "files": sizes,
            "skipped": skipped,
            "pixels": pixels.tolist(),
        }
        write_table(self.root / plan.marker, index_table(rows, self.parts), notes)


def _span(file: File, data: bytes) -> Span:
    return Span(file.url, file.offset, file.size, checksum(data))


def load_entry(entry: Entry, rule: MaskRule) -> tuple[bytes, Header, Mask | None] | str:
    """The image's bytes, its header and its mask, or the reason for skipping it."""
    part = ""
    try:
        data = entry.image.read()
        header, part = read_header(data), "its mask: "
        return data, header, entry.annotation.mask(rule, header, str(entry.image)) if entry.annotation else None
    except BadImageError as error:
        return f"{part}{error}"


class Generation:
    """The images of a source that a data set does not hold yet."""

    def __init__(self, root: Location, source: Source, task: str, shard_size: int | None) -> None:
        self.root, self.source = root, source
        parts = ["image", "mask"] if source.is_labeled else ["image"]
        self.before = Manifest.find(root) or Manifest(task=task, parts=parts, classes=source.classes)
        asked = {"task": task, "parts": parts} | ({"classes": source.classes} if source.classes else {})
        require_same(root, self.before.model_dump(), asked)
        if not self.before.generation and not Packing.find(root):
            require_empty(root, "data set")
        self.packer = ShardPacker(root, parts, source.rule, source.stays_in_place)
        self.plans = list(_plan_shards(*self._new_entries(), self.before.next_shard, shard_size))

    def start(self) -> list[ShardPlan]:
        """Claim the folder. Returns the shards that no earlier attempt finished."""
        if not self.before.generation:
            Packing().save(self.root)
        sizes = {f"shards/{file.name}": file.size for file in (self.root / "shards").files()}

        def is_done(plan: ShardPlan) -> bool:
            notes = notes_of(read_table(self.root / plan.marker, [])) if plan.marker in sizes else {}
            return notes.get("inputs") == plan.digest and notes["bytes"] == sizes.get(plan.tar)

        todo = [plan for plan in self.plans if not is_done(plan)]
        for plan in todo:
            if plan.marker in sizes:
                (self.root / plan.marker).delete()
        return todo

    def abandon(self) -> None:
        """After a refusal, leave the folder as it was unless a finished shard is worth keeping."""
        if not self.before.generation and not (self.root / "shards").files():
            (self.root / Packing.FILE).delete()

    def gather(self) -> tuple[Manifest, pa.Table]:
        """The next manifest and its new index rows, from the shards' markers."""
        manifest = self.before.model_copy(deep=True)
        markers = [read_table(self.root / plan.marker) for plan in self.plans]
        pixels = np.zeros(256, np.int64)
        pixels[: len(manifest.class_pixels)], pixels[IGNORE] = manifest.class_pixels, manifest.ignored_pixels
        for plan, notes in zip(self.plans, map(notes_of, markers), strict=True):
            for entry in plan.entries if manifest.skipped else ():
                manifest.skipped.pop(entry.name, None)
            manifest.shards |= notes["files"]
            manifest.next_shard = plan.number + 1
            manifest.skipped |= notes["skipped"]
            pixels += notes["pixels"]
        index = pa.concat_tables(markers)
        if self.source.is_labeled and len(index):
            manifest.classes = self._classes(pixels)
            manifest.class_pixels, manifest.ignored_pixels = pixels[: len(manifest.classes)].tolist(), int(pixels[-1])
        manifest.generation += 1
        manifest.images += len(index)
        manifest.fingerprint = fingerprint(index, manifest.fingerprint)
        manifest.indexes.append(f"index/{manifest.generation:06d}.parquet")
        return manifest, index

    def commit(self, manifest: Manifest, index: pa.Table) -> Manifest:
        """Publish the generation, unless it adds nothing, and clear away what no manifest names."""
        if len(index):
            write_table(self.root / manifest.indexes[-1], index)
            manifest.save(self.root)
        else:
            manifest = self.before.model_copy(update={"skipped": manifest.skipped})
        for file in (self.root / "shards").files():
            name = f"shards/{file.name}"
            is_ours = re.fullmatch(r"\d{6}\.(tar|parquet)", file.name) or is_partial(name)
            if is_ours and name not in manifest.shards:
                (self.root / name).delete()
        (self.root / Packing.FILE).delete()
        return manifest

    def _new_entries(self) -> tuple[list[Entry], list[int]]:
        rule_stamp = xxh3_64_intdigest(repr((self.source.rule, self.source.stays_in_place)).encode())
        entries = self.source.entries
        stamps = [entry.stamp(rule_stamp) for entry in entries]
        if not self.before.generation:
            return entries, stamps
        dataset = Dataset(self.root, self.before)
        rows = {name: number for number, name in enumerate(dataset.index["name"].to_pylist())}
        packed_stamps = dataset.index["stamp"].to_pylist()
        for entry, stamp in zip(entries, stamps, strict=True):
            if entry.name in rows and stamp != packed_stamps[rows[entry.name]]:
                self._require_unchanged(entry, dataset.row(rows[entry.name], self.before.parts))
        new = [number for number, entry in enumerate(entries) if entry.name not in rows]
        return [entries[number] for number in new], [stamps[number] for number in new]

    def _require_unchanged(self, entry: Entry, row: Row) -> None:
        outcome = load_entry(entry, self.source.rule)
        data, _, mask = (b"", None, None) if isinstance(outcome, str) else outcome
        for part, content in {"image": data, "mask": mask.png if mask else b""}.items():
            if part in row.spans and checksum(content) != row.spans[part].checksum:
                raise UserError(
                    f"{self.root} already holds {entry.name} with another {part}, and packed data is never "
                    "replaced. Pack into a new data set, or rename the file if it is another image."
                )

    def _classes(self, pixels: np.ndarray) -> list[str]:
        present = np.flatnonzero(pixels[:IGNORE]).tolist()
        known = self.before.classes
        if not present:
            raise UserError("Every pixel of every mask is ignored. Check --ignore and --map; 255 means ignore.")
        if present == [0] and pixels[IGNORE] and IGNORE not in self.source.rule.values:
            raise UserError(
                "The masks hold only 0 and 255, and 255 means ignore, so the objects would never be learnt. "
                "Pass --map 255=1 to make them a class, or --ignore 255 if they are to be ignored."
            )
        if present[-1] < len(known):
            return known
        if known != numbered_classes(len(known)):
            raise UserError(f"The new masks hold the value {present[-1]}, and {self.root} has {len(known)} classes.")
        return numbered_classes(max(2, present[-1] + 1))


def default_shard_size(images: int) -> int:
    return min(SHARD_IMAGES, max(MIN_SHARD_IMAGES, -(-images // MIN_SHARDS)))


def _plan_shards(entries: Sequence[Entry], stamps: list[int], first: int, size: int | None) -> Iterator[ShardPlan]:
    size = size or default_shard_size(len(entries))
    start, filled = 0, 0
    for stop, entry in enumerate(entries, 1):
        filled += entry.image.size
        if stop - start == size or filled >= SHARD_BYTES or stop == len(entries):
            yield ShardPlan(first, list(entries[start:stop]), stamps[start:stop])
            first, start, filled = first + 1, stop, 0
