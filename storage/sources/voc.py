"""Pascal VOC, and other sets in its layout."""

import re
from collections.abc import Sequence

from .folders import SiblingFolders
from .lists import ClassList, parse_split, read_text
from .source import Annotation
from .tree import Finder, Tree

CLASSES = [
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
]


class Voc(SiblingFolders):
    format = "voc"
    names_its_images = True
    IMAGES = ("JPEGImages",)
    MASKS = ("SegmentationClass",)
    EXPECTED = ("SegmentationObject", "SegmentationClassAug", "SegmentationClassVisualization")

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        lists = tree.find(r"ImageSets/Segmentation/([^/]+)\.txt")
        self._lists = {found[2]: tree.others[name] for name, found in lists.items()}

    def splits(self) -> list[str]:
        return sorted(self._lists)

    def split(self, name: str) -> list[str]:
        finder, lines = Finder(self.images), parse_split(read_text(self._lists[name]), self._lists[name])
        return [finder.one(line.image, line.origin, self.tree.location) for line in lines]

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        own = super().classes(annotations)
        is_pascal = all(re.search(r"(/20[01]\d_|VOC2007/JPEGImages/)\d{6}\.jpg$", str(f)) for f in self._paths())
        return ClassList(CLASSES, {}, {}) if is_pascal and not own.names else own

    def _paths(self) -> list[str]:
        return [f"/{file.member}" if file.member else file.url for file in self.images.values()]
