"""Cityscapes: raw label ids to the 19 train ids. `test` and `train_extra` have no fine masks and pack as pools."""

from collections.abc import Sequence

from ..errors import UserError
from ..targets import IGNORE
from .lists import ClassList
from .source import Annotation, Layout, MaskFile, Request
from .tree import Tree

LABEL_IDS = {
    "road": 7,
    "sidewalk": 8,
    "building": 11,
    "wall": 12,
    "fence": 13,
    "pole": 17,
    "traffic light": 19,
    "traffic sign": 20,
    "vegetation": 21,
    "terrain": 22,
    "sky": 23,
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}


class Cityscapes(Layout):
    format = "cityscapes"
    names_its_classes = has_split_folders = True

    def __init__(self, tree: Tree, masks: Tree) -> None:
        self._found = tree.find(r"([^/]+)_leftImg8bit\.\w+", tree.images)
        self.images = {name: tree.images[name] for name in self._found}
        found = masks.find(r"([^/]+)_gtFine_labelIds\.png", masks.images)
        found = found or masks.find(r"([^/]+)_gtFine_labelTrainIds\.png", masks.images)
        self._masks = {match[2]: masks.images[name] for name, match in found.items()}
        self.note_left_out(tree, {*self.images, *tree.images.containing("_gtFine_", "_gtCoarse_")}, "leftImg8bit")

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        if not any(tree.images.containing("_leftImg8bit.")):
            return None
        layout = cls(tree, Tree(request.masks) if request.masks else tree)
        return layout if layout._masks or not (request.masks or layout.notes) else None

    def annotation(self, image: str) -> Annotation | None:
        file = self._masks.get(self._found[image][2])
        return MaskFile(file) if file and self.split_of(image) != "test" else None  # the test masks are blank

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        raw = {isinstance(mask, MaskFile) and "_labelIds." in str(mask.file) for mask in annotations}
        if len(raw) > 1:
            raise UserError("Some masks are labelIds and some are not. Make the listed masks all exist, or none.")
        to_train_ids = dict.fromkeys(range(34), IGNORE) | {raw_id: n for n, raw_id in enumerate(LABEL_IDS.values())}
        return ClassList(list(LABEL_IDS), to_train_ids if raw.pop() else {}, {})

    def split_of(self, image: str) -> str:
        return next((part for part in image.split("/") if part in ("train", "val", "test", "train_extra")), "")
