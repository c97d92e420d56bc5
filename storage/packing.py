"""Packing one shard. The packer knows nothing of the other shards, or of the cluster."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .ahead import map_ahead
from .documents import write_table
from .errors import BadImageError
from .images import Header, read_header
from .index import Row, index_file, index_table, summary
from .location import Location
from .masks import IGNORE, Mask, MaskRule
from .shards import ShardWriter, Span, checksum, shard_file, write_shard
from .sources.archives import File
from .sources.source import Entry, MaskFile


class ShardPlan(NamedTuple):
    number: int
    entries: list[Entry]
    stamps: list[int]
    digest: str  # of the names and stamps


@dataclass(frozen=True)
class ShardPacker:
    root: Location
    parts: list[str]
    rule: MaskRule
    in_place: bool  # index the images in the tars where they lie, and the masks too if they need no change

    def __call__(self, plan: ShardPlan) -> None:
        """Write the tar, and then its piece of the index, which marks it as finished."""
        rows, skipped, pixels, binary_masks = [], {}, np.zeros(256, np.int64), 0
        first = plan.entries[0].image
        threads = Location(first.url).threads if first.has_byte_range else 0
        with write_shard(self.root, shard_file(plan.number)) as shard:
            loaded = map_ahead(lambda entry: load_entry(entry, self.rule), plan.entries, threads)
            for entry, stamp, outcome in zip(plan.entries, plan.stamps, loaded, strict=True):
                if isinstance(outcome, str):
                    skipped[entry.name] = outcome
                    continue
                data, header, mask = outcome
                key = f"{plan.number:06d}_{len(rows):06d}"
                spans = {"image": self._place(shard, f"{key}.{header.suffix}", data, entry.image)}
                if mask:
                    file = (
                        entry.annotation.file if mask.is_as_stored and isinstance(entry.annotation, MaskFile) else None
                    )
                    spans["mask"] = self._place(shard, f"{key}.mask.png", mask.png, file)
                    pixels += mask.pixels
                    binary_masks += bool(mask.pixels[IGNORE]) and not mask.pixels[1:IGNORE].any()
                rows.append(Row(key, entry.name, header.width, header.height, stamp, spans))
        files = sorted({span.file for row in rows for span in row.spans.values()})
        notes = summary(rows) | {
            "inputs": plan.digest,
            "bytes": shard.size,
            "files": {file: shard.size if file == shard.name else Location(file).stat().size for file in files},
            "skipped": skipped,
            "pixels": [(value, count) for value, count in enumerate(pixels.tolist()) if count],
            "binary_masks": binary_masks,
        }
        write_table(self.root / index_file(plan.number), index_table(rows, self.parts), notes)

    def _place(self, shard: ShardWriter, member: str, data: bytes, origin: File | None) -> Span:
        if self.in_place and origin:
            return Span(origin.url, origin.offset, origin.size, checksum(data))
        return shard.add(member, data)


def load_entry(entry: Entry, rule: MaskRule) -> tuple[bytes, Header, Mask | None] | str:
    """The image's bytes, its header and its mask, or the reason for skipping it."""
    part = ""
    try:
        data = entry.image.read()
        header, part = read_header(data), "its mask: "
        return data, header, entry.annotation.mask(rule, header, str(entry.image)) if entry.annotation else None
    except BadImageError as error:
        return f"{part}{error}"
    except FileNotFoundError:
        return f"{part}the file is gone, or is a link to nowhere"
