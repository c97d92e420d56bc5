"""A user's own folders: images alone, images and `--masks`, or `images/` beside `masks/`."""

import re
from collections.abc import Mapping, Sequence

from ..errors import UserError, listed
from .archives import File
from .lists import ClassList, parse_classes, read_text
from .source import Annotation, Layout, MaskFile, Request
from .tree import Tree, grouped, stem_of

SPLIT_NAME = re.compile(r"(train|training|val|valid|validation|dev|test|testing|unlabell?ed)\d*", re.IGNORECASE)
_MASK_ENDING = re.compile(r"[._-](mask|seg|label|gt|l)$")


class Folders(Layout):
    """Each image's mask has its relative name, whatever the suffix or letter case, perhaps with `_mask` added."""

    format = "folder"

    def __init__(self, images: Mapping[str, File], masks: Mapping[str, File]) -> None:
        self.images, self.masks, self.has_labels = images, masks, bool(masks)
        self._by_stem = grouped(masks)
        taken = grouped(map(self.relative, images)) if masks else {}
        for stem, names in list(self._by_stem.items()):
            if stem not in taken:
                self._by_stem.setdefault(_MASK_ENDING.sub("", stem), names)

    def annotation(self, image: str) -> Annotation | None:
        stem = stem_of(self.relative(image))
        found = self._by_stem.get(self.relative(image).casefold()) or self._by_stem.get(stem.casefold(), [])
        found = [mask for mask in found if stem_of(mask) == stem] or found
        if len(found) > 1:
            raise UserError(f"{image} has several masks: {listed(self.masks[mask] for mask in found)}. Keep one.")
        return MaskFile(self.masks[found[0]]) if found else None

    def relative(self, image: str) -> str:
        """The part of an image's name that its mask shares."""
        return image


class SiblingFolders(Folders):
    """`images/` beside `masks/`, with any splits as folders above or below them."""

    IMAGES: Sequence[str] = ("images", "imgs", "img", "img_dir")
    MASKS: Sequence[str] = ("masks", "mask", "labels", "label", "annotations", "annotation", "ann_dir", "gt")
    EXPECTED: Sequence[str] = ()  # other folders of pictures that belong to the format
    has_split_folders = True

    def __init__(self, tree: Tree, apart: Tree | None = None) -> None:
        self.tree, self._found = tree, tree.below(self.IMAGES)
        masks = {self.place(found): tree.images[name] for name, found in tree.below(self.MASKS).items()}
        super().__init__(
            {name: tree.images[name] for name in self._found}, apart.unwrapped_images() if apart else masks
        )
        self.note_left_out(
            tree, {*self.images, *tree.below([*self.MASKS, *self.EXPECTED])}, "the image and mask folders"
        )

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        parents = {found[1] for found in tree.below(cls.MASKS).values()} if request.masks is None else set()
        return cls(tree) if parents and any(found[1] in parents for found in tree.below(cls.IMAGES).values()) else None

    def relative(self, image: str) -> str:
        return self.place(self._found[image])

    def place(self, found: re.Match[str]) -> str:
        """A file's name without the folder that says what it is."""
        return found[1] + found[2]

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        found = [self.tree.others[name] for name in self.tree.find(r"(?:classes|class_names|labelmap)\.txt")]
        return parse_classes(read_text(found[0]), found[0]) if len(found) == 1 else super().classes(annotations)

    def split_of(self, image: str) -> str:
        return split_folder(image)


def split_folder(image: str) -> str:
    return next((part for part in reversed(image.split("/")[:-1]) if SPLIT_NAME.fullmatch(part)), "")


def plain_folders(tree: Tree, request: Request) -> Folders:
    images = tree.images if request.split_list else tree.unwrapped_images()
    if request.masks is None:
        return Folders(images, {})
    masks = Tree(request.masks, tree.endings).unwrapped_images()
    if request.masks == tree.location:  # side by side: a.jpg with a.png, or a.png with a_mask.png
        marked = {name: file for name, file in masks.items() if _MASK_ENDING.search(stem_of(name).lower())}
        masks = marked or {name: file for name, file in masks.items() if name.lower().endswith(".png")}
    if not masks:
        raise UserError(f"--masks {request.masks} holds no mask images. Check the path.")
    mask_files = set(masks.values())
    return Folders({name: file for name, file in images.items() if file not in mask_files}, masks)


def mask_lookalikes(tree: Tree) -> list[str]:
    """Files whose names say that they are masks."""
    hints = ("mask", ".seg", "_seg.", "_label.", "_gt.", "label/", "labels/", "annotations/")
    in_folder = re.compile(r"(.*/)?(masks?|labels?|annotations)/.*\.(png|tiff?|bmp)", re.IGNORECASE)
    by_ending = re.compile(r".*[._-](mask|seg|label|gt)\.(png|tiff?|bmp|npy|npz|nii|nii\.gz)", re.IGNORECASE)
    names = (name for files in (tree.images, tree.others) for name in files.containing(*hints))
    return [name for name in names if in_folder.fullmatch(name) or by_ending.fullmatch(name)]
