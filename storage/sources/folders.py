"""A user's own folders: images alone, images and `--masks`, or `images/` beside `masks/`."""

import re
from collections.abc import Sequence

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

    def __init__(self, images: dict[str, File], masks: dict[str, File]) -> None:
        self.images, self.masks = images, masks
        self._by_stem = grouped(masks)
        for stem, names in list(self._by_stem.items()):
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

    IMAGES = "images|imgs?|img_dir"
    MASKS = "masks?|labels?|annotations?|ann_dir|gt"

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._found = {n: found for n, found in tree.find(rf"(?:{self.IMAGES})/(.+)").items() if n in tree.images}
        masks = {
            m[1] + m[2]: tree.images[n] for n, m in tree.find(rf"(?:{self.MASKS})/(.+)").items() if n in tree.images
        }
        super().__init__({name: tree.images[name] for name in self._found}, masks)
        if others := len(tree.images) - len(self.images) - len(masks):
            self.notes = [
                f"{others} images of {tree.location} lie outside its image and mask folders and are left out."
            ]

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        if request.masks or not tree.has_folder(cls.IMAGES) or not tree.has_folder(cls.MASKS):
            return None
        layout = cls(tree)
        return layout if any(map(layout.annotation, layout.images)) else None

    def relative(self, image: str) -> str:
        return self._found[image][1] + self._found[image][2]

    def splits(self) -> list[str]:
        return sorted({split for image in self.images if (split := self._split_of(image))})

    def split(self, name: str) -> list[str]:
        return [image for image in self.images if self._split_of(image) == name]

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        found = [self.tree.files[name] for name in self.tree.find(r"(?:classes|class_names|labelmap)\.txt")]
        return parse_classes(read_text(found[0]), found[0]) if len(found) == 1 else super().classes(annotations)

    def _split_of(self, image: str) -> str | None:
        return next((part for part in reversed(image.split("/")[:-1]) if SPLIT_NAME.fullmatch(part)), None)


def plain_folders(tree: Tree, request: Request) -> Layout:
    images = tree.images if request.split_list else tree.unwrapped_images()
    if request.masks is None:
        return Folders(images, {})
    masks = Tree(request.masks).unwrapped_images()
    if request.masks == tree.location:  # side by side: a.jpg with a.png, or a.png with a_mask.png
        marked = {name: file for name, file in masks.items() if _MASK_ENDING.search(stem_of(name).lower())}
        masks = marked or {name: file for name, file in masks.items() if name.lower().endswith(".png")}
    if not masks:
        raise UserError(f"--masks {request.masks} holds no mask images. Check the path.")
    mask_files = set(masks.values())
    return Folders({name: file for name, file in images.items() if file not in mask_files}, masks)
