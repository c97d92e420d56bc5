"""Packing one shard. The packer knows nothing of the other shards, or of the cluster."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from .ahead import map_ahead
from .documents import write_table
from .entries import Loaded, load_image, load_volume
from .index import Row, index_file, index_table, summary
from .location import Location
from .masks import MaskRule
from .shards import ShardWriter, Span, checksum, shard_file, write_shard
from .sources.archives import File
from .sources.source import Entry, MaskFile
from .targets import IGNORED
from .tasks import Kind


class ShardPlan(NamedTuple):
    number: int
    entries: list[Entry]
    stamps: list[int]
    digest: str  # of the names and stamps


@dataclass(frozen=True)
class ShardPacker:
    root: Location
    kind: Kind
    parts: list[str]
    rule: MaskRule
    in_place: bool  # index the images in the tars where they lie, and the masks too if they need no change

    def __call__(self, plan: ShardPlan) -> None:
        """Write the tar, and then its piece of the index, which marks it as finished."""
        rows, skipped, counts, binary_masks = [], {}, Counter[int](), 0
        turned, doubtful, first = 0, [], plan.entries[0].image
        threads = Location(first.url).threads if first.has_byte_range else 0
        with write_shard(self.root, shard_file(plan.number)) as shard:
            loaded = map_ahead(self.load, plan.entries, threads)
            for entry, stamp, outcome in zip(plan.entries, plan.stamps, loaded, strict=True):
                if isinstance(outcome, str):
                    skipped[entry.name] = outcome
                    continue
                for name, header, inputs, target in outcome:
                    key, spans = f"{plan.number:06d}_{len(rows):06d}", {}
                    for part, (ending, data) in inputs.items():
                        spans[part] = self._place(shard, f"{key}.{ending}", data, entry.image)
                    if target:
                        part, source = self.kind.target, entry.annotation
                        file = source.file if target.is_as_stored and isinstance(source, MaskFile) else None
                        spans[part] = self._place(shard, self.kind.member(key, part), target.data, file)
                        counts.update(target.counts)
                        binary_masks += target.counts.keys() - {0} == {IGNORED}
                        turned += target.was_turned
                        doubtful += [name] * (header.turns_unseen and not target.is_oriented)
                    rows.append(Row(key, name, header.width, header.height, stamp, spans))
        files = sorted({span.file for row in rows for span in row.spans.values()})
        notes = summary(rows) | {
            "inputs": plan.digest,
            "bytes": shard.size,
            "files": {file: shard.size if file == shard.name else Location(file).stat().size for file in files},
            "skipped": skipped,
            "counts": sorted(counts.items()),
            "binary_masks": binary_masks,
            "turned": turned,
            "doubtful": doubtful,
        }
        write_table(self.root / index_file(plan.number), index_table(rows, self.parts), notes)

    def load(self, entry: Entry) -> list[Loaded] | str:
        return (load_volume if self.kind.has_volumes else load_image)(entry, self.rule)

    def _place(self, shard: ShardWriter, member: str, data: bytes, origin: File | None) -> Span:
        if self.in_place and origin:
            return Span(origin.url, origin.offset, origin.size, checksum(data))
        return shard.add(member, data)
