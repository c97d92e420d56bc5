"""One folder for each class, perhaps below a folder for each split."""

import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..images import Header
from ..masks import MaskRule
from ..targets import Target
from .folders import SPLIT_NAME
from .lists import ClassList, named_classes
from .source import Annotation, Layout, Request
from .tree import Tree

_SPLIT = re.compile(rf"(^|[_ -]){SPLIT_NAME.pattern}(_?set)?$", re.IGNORECASE)


class ClassName(NamedTuple):
    identity: str

    def target(self, rule: MaskRule, header: Header, image_name: str) -> Target:
        number = rule.id_of(self.identity, image_name)
        return Target(b"%d" % number, {number: 1})


class ClassFolders(Layout):
    format = "class-folders"
    label, has_masks = "class folder", False

    def __init__(self, tree: Tree) -> None:
        self.images = tree.images
        folders = {posixpath.dirname(name) for name in tree.images}
        common = posixpath.commonpath(folders)
        below = {folder: folder[len(common) :].strip("/").split("/") for folder in folders}
        # One class may well be called "train". A split has folders in it, unless all at its level are so called.
        is_split = {parts[0]: _SPLIT.search(parts[0]) for parts in below.values()}
        has_splits = all(is_split.values()) or any(is_split[top] for top, *inner in below.values() if inner)
        self._pools = {top for top, found in is_split.items() if has_splits and (not found or "unlabel" in top.lower())}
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
        split, name = self._places[posixpath.dirname(image)]
        return ClassName(name) if name and split not in self._pools else None

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        """Those of all splits, so that they agree."""
        return named_classes({name for split, name in self._places.values() if split not in self._pools} - {""})
