"""ADE20K's scene-parsing challenge, with its masks as downloaded or as UniMatch's authors converted them."""

from collections.abc import Sequence

from ..images import decode_plane
from ..masks import IGNORE, REFUSE
from ..targets import numbered_classes
from .folders import Folders, SiblingFolders, plain_folders
from .lists import ClassList, read_text
from .source import Annotation, Layout, MaskFile, Request
from .tree import Tree

CLASS_COUNT = 150
SAMPLED_MASKS = 64


class Ade20k(SiblingFolders):
    format = "ade20k"
    names_its_classes = True
    IMAGES = ("images",)
    MASKS = ("annotations",)

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        if 2 * sum(1 for _ in tree.images.containing("ADE_train_", "ADE_val_")) <= len(tree.images):
            return None
        return _Ade20kMasks(tree, plain_folders(tree, request)) if request.masks else super().detect(tree, request)

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        # Nearly every mask has unlabelled pixels, which are 0 as downloaded and 255 once converted.
        sample = [mask for mask in annotations[:: -(-len(annotations) // SAMPLED_MASKS)] if isinstance(mask, MaskFile)]
        is_converted = any(decode_plane(mask.data or mask.file.read()).histogram()[IGNORE] for mask in sample)
        shift = {0: IGNORE, IGNORE: REFUSE} | {value: value - 1 for value in range(1, CLASS_COUNT + 1)}
        return ClassList(self._names(), {} if is_converted else shift, {})

    def _names(self) -> list[str]:
        for file in self.tree.find(r"objectInfo150\.txt"):
            lines = read_text(self.tree.others[file]).strip().splitlines()[1:]
            synonyms = [line.split(None, 4)[-1].strip() for line in lines if line.strip()]
            firsts = [names.replace(";", ",").split(",")[0] for names in synonyms]
            if len(firsts) == CLASS_COUNT:
                return [
                    first if firsts.count(first) == 1 else names for first, names in zip(firsts, synonyms, strict=True)
                ]
        return numbered_classes(CLASS_COUNT)


class _Ade20kMasks(Ade20k):
    """A folder of its images, with `--masks`."""

    def __init__(self, tree: Tree, folders: Folders) -> None:
        self.tree = tree
        Folders.__init__(self, folders.images, folders.masks)

    def relative(self, image: str) -> str:
        return image
