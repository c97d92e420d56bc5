"""One folder for each class, perhaps below a folder for each split."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from ..images import Header
from ..masks import MaskRule
from ..targets import Target
from .folders import SPLIT_NAME
from .lists import ClassList, named_classes
from .source import Annotation, Layout, Request
from .tree import Tree


class ClassName(NamedTuple):
    identity: str

    def target(self, rule: MaskRule, header: Header, image_name: str) -> Target:
        number = rule.id_of(self.identity, image_name)
        return Target(b"%d" % number, {number: 1})


class ClassFolders(Layout):
    format = "class-folders"
    label = "class folder"

    def __init__(self, tree: Tree) -> None:
        self.images = tree.images
        folders = {posixpath.dirname(name) for name in tree.images}
        common = posixpath.commonpath(folders)
        below = {folder: folder[len(common) :].strip("/").split("/") for folder in folders}
        # One class may well be called "train". Splits are folders of which all are so called.
        has_splits = all(SPLIT_NAME.fullmatch(parts[0]) for parts in below.values())
        only = next((part for part in common.split("/") if SPLIT_NAME.fullmatch(part)), "")
        self._places = {
            folder: (parts[0], "".join(parts[1:2])) if has_splits else (only, parts[0])
            for folder, parts in below.items()
        }

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        layout = cls(tree) if tree.images and not request.masks else None
        return layout if layout and layout.classes([]).names else None

    def splits(self) -> list[str]:
        return sorted({split for split, _ in self._places.values()} - {""})

    def split_of(self, image: str) -> str:
        return self._places[posixpath.dirname(image)][0]

    def annotation(self, image: str) -> Annotation | None:
        name = self._places[posixpath.dirname(image)][1]
        return ClassName(name) if name else None

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        """Those of all splits, so that they agree."""
        return named_classes({name for _, name in self._places.values()} - {""})
