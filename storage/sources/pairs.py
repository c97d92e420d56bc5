"""Pairs of dates as LEVIR-CD and WHU-CD have them: `A/`, `B/` and `label/`, with the same names in each."""

from collections.abc import Iterable, Sequence

from ..errors import UserError
from .folders import Folders, SiblingFolders
from .lists import ClassList
from .source import Annotation, Entry, Layout, MaskFile, Request
from .tree import Tree
from .voc import ListedSplits

CLASSES = ["unchanged", "changed"]


class Pairs(ListedSplits, SiblingFolders):
    format = "pairs"
    is_binary = True
    IMAGES = ("A", "before", "t1", "time1", "im1")
    EXPECTED = ("B", "after", "t2", "time2", "im2")
    MASKS = (*SiblingFolders.MASKS, "out")

    def __init__(self, tree: Tree, masks: Tree | None) -> None:
        SiblingFolders.__init__(self, tree, masks)
        after = {self.place(found): tree.images[name] for name, found in tree.below(self.EXPECTED).items()}
        self._after = Folders({self.relative(name): file for name, file in self.images.items()}, after)
        self.find_lists(r"list/([^/]+)\.txt")

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        if not (tree.below(cls.IMAGES) and tree.below(cls.EXPECTED)):
            raise UserError(f"{tree.location} has no folders A and B. Put each pair's dates there, under one name.")
        return cls(tree, request.masks and Tree(request.masks))

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        return ClassList(list(CLASSES), {}, {})

    def completed(self, entries: Iterable[Entry]) -> Iterable[Entry]:
        return map(self._with_after, entries)

    def _with_after(self, entry: Entry) -> Entry:
        after = self._after.annotation(self.relative(entry.name)) if entry.name in self.images else None
        if not isinstance(after, MaskFile):
            raise UserError(f"{entry.image} has no image of its name in the folder B. Add that, or remove it.")
        if after.file.is_sequential:
            raise UserError(f"{after.file.url} can only be read in order, and a pair's dates lie apart. Unpack it.")
        return entry._replace(after=after.file)
