"""Pascal VOC, and other sets in its layout."""

import re
from collections.abc import Sequence

from .archives import File
from .folders import SiblingFolders, split_folder
from .lists import ClassList, parse_split, read_text
from .source import Annotation, Layout
from .tree import Finder, Tree

CLASSES = [
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
]


class ListedSplits(Layout):
    """Splits that text files in the source define. Without any, its folders do."""

    tree: Tree
    has_split_folders = True

    def find_lists(self, pattern: str) -> None:
        self._lists: dict[str, list[tuple[str, File]]] = {}  # by split, with the folder that each is about
        for name, found in self.tree.find(pattern).items():
            self._lists.setdefault(found[2], []).append((found[1], self.tree.others[name]))
        self.names_its_images = bool(self._lists)

    def splits(self) -> list[str]:
        return sorted(self._lists) or super().splits()

    def split(self, name: str) -> list[str]:
        if not self._lists:
            return super().split(name)
        images = []
        for folder, file in self._lists[name]:
            finder = Finder({image: own for image, own in self.images.items() if image.startswith(folder)})
            images += [
                finder.one(line.image, line.origin, self.tree.location) for line in parse_split(read_text(file), file)
            ]
        return images

    def split_of(self, image: str) -> str:
        return split_folder(image)


class Voc(ListedSplits, SiblingFolders):
    format = "voc"
    IMAGES = ("JPEGImages",)
    MASKS = ("SegmentationClass",)
    EXPECTED = ("SegmentationObject", "SegmentationClassAug", "SegmentationClassVisualization")

    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self.find_lists(r"ImageSets/Segmentation/([^/]+)\.txt")

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        own = super().classes(annotations)
        is_pascal = all(re.search(r"(/20[01]\d_|VOC2007/JPEGImages/)\d{6}\.jpg$", str(f)) for f in self._paths())
        return ClassList(CLASSES, {}, {}) if is_pascal and not own.names else own

    def _paths(self) -> list[str]:
        return [f"/{file.member}" if file.member else file.url for file in self.images.values()]
