"""What every source format yields: entries, the classes, and the rule for reading masks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from ..errors import UserError, listed
from ..images import Header
from ..location import Location
from ..masks import Mask, MaskRule
from .tree import File, by_stem, stem_of


@dataclass(frozen=True)
class Request:
    """The options of `pack` that say what to take from a source."""

    masks: Location | None = None
    split_list: Location | None = None
    classes: Location | None = None
    split: str | None = None
    ignore: Sequence[str] = ()
    maps: Sequence[str] = ()
    unlabeled: bool = False


class Annotation(Protocol):
    """Whatever a mask is made from."""

    @property
    def identity(self) -> object:
        """A value whose text changes when the annotation does."""

    def mask(self, rule: MaskRule, header: Header, image_name: str) -> Mask: ...


class MaskFile(NamedTuple):
    file: File

    @property
    def identity(self) -> object:
        return self.file[:3]

    def mask(self, rule: MaskRule, header: Header, image_name: str) -> Mask:
        return rule.read(self.file.read(), str(self.file), header, image_name)


class Entry(NamedTuple):
    name: str
    image: File
    annotation: Annotation | None = None

    def stamp(self, rule_stamp: int) -> int:
        """Changes when the entry's files or the rule for reading them do."""
        return xxh3_64_intdigest(f"{self.image[:3]}{self.annotation and self.annotation.identity}".encode(), rule_stamp)


@dataclass
class Source:
    format: str
    entries: list[Entry]
    classes: list[str] = field(default_factory=list)  # empty where only the masks can tell
    rule: MaskRule = field(default_factory=MaskRule)
    notes: list[str] = field(default_factory=list)

    @property
    def is_labeled(self) -> bool:
        return self.entries[0].annotation is not None


def pair(images: dict[str, File], masks: dict[str, File], where: object) -> list[Entry]:
    """Give each image the mask that has its relative name, whatever the suffix or letter case."""
    stems, entries, missing = by_stem(masks), [], []
    for name, image in images.items():
        found = stems.get(stem_of(name).casefold()) or stems.get(name.casefold(), [])
        found = [mask for mask in found if masks[mask] != image]
        found = [mask for mask in found if stem_of(mask) == stem_of(name)] or found
        if len(found) > 1:
            raise UserError(f"{name} has several masks in {where}: {listed(found)}. Keep one.")
        if found:
            entries.append(Entry(name, image, MaskFile(masks[found[0]])))
        else:
            missing.append(name)
    if missing:
        raise UserError(
            f"{len(missing)} of {len(images)} images have no mask of the same name in {where}: {listed(missing)}. "
            "Add the masks, or name the labelled images and their masks in a --list file."
        )
    return entries
