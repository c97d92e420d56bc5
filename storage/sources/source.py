"""What every source format yields: entries, the classes, and the rule for reading masks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from ..errors import listed
from ..images import Header
from ..location import Location
from ..masks import MaskRule
from ..targets import Target
from .archives import File
from .lists import ClassList
from .tree import Tree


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
    """Whatever a target is made from."""

    @property
    def identity(self) -> object:
        """A value whose text changes when the annotation does."""

    def target(self, rule: MaskRule, header: Header, image_name: str) -> Target: ...


class MaskFile(NamedTuple):
    file: File
    data: bytes | None = None  # read ahead, where the file is slow to reach out of order

    @property
    def identity(self) -> object:
        return self.file[:4]

    def target(self, rule: MaskRule, header: Header, image_name: str) -> Target:
        return rule.read(self.data or self.file.read(), str(self.file), header, image_name)


class Entry(NamedTuple):
    name: str
    image: File
    annotation: Annotation | None = None
    after: File | None = None  # the later date of a pair

    def stamp(self, rule_stamp: int = 0) -> int:
        """Changes when the entry's files or the rule for reading them do."""
        text = f"{self.image[:4]}{self.annotation and self.annotation.identity}{self.after or ()!r}"
        return xxh3_64_intdigest(text.encode(), rule_stamp)


class Layout:
    """How one format arranges images and annotations. Images are named as in the tree."""

    format: str
    label = "mask"  # what an image needs, for messages
    stays_in_place = False  # whether its images are indexed where they lie
    names_its_classes = False  # whether the format fixes what the values in its masks mean
    has_labels = True
    has_masks = True  # or else its labels name their classes
    is_binary = False  # whether 255 in a mask is class 1
    has_split_folders = False
    names_its_images = False  # whether a split is a list, which may leave images out
    images: Mapping[str, File]
    notes: Sequence[str] = ()

    def splits(self) -> list[str]:
        """The names of its parts, of which the user must choose one. Empty where it has none."""
        return sorted({self.split_of(image) for image in self.images} - {""}) if self.has_split_folders else []

    def split(self, name: str) -> list[str]:
        """The images of one of `splits`."""
        return [image for image in self.images if self.split_of(image) == name]

    def split_of(self, image: str) -> str:
        return ""

    def completed(self, entries: Iterable[Entry]) -> Iterable[Entry]:
        return entries

    def photographs(self) -> set[str]:
        return set(self.images)

    def note_left_out(self, tree: Tree, known: set[str], place: str) -> None:
        if others := [name for name in tree.images if name not in known]:
            self.notes = [*self.notes, f"{len(others)} images lie outside {place} and are left out: {listed(others)}."]

    def annotation(self, image: str) -> Annotation | None:
        return None

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        """What the values in these annotations mean, as far as the format says."""
        return ClassList([], {}, {})


@dataclass
class Source:
    format: str
    entries: Iterable[Entry]  # to be gone through once
    count: int
    is_labeled: bool
    stays_in_place: bool
    notes: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # empty where only the masks can tell
    rule: MaskRule = field(default_factory=MaskRule)
