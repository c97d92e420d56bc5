"""Other people's WebDataset tars. Members pair up by name, so neither their order nor dots in names matter."""

import re

from ..errors import BadImageError
from ..images import opened
from .files import Files
from .source import Annotation, Layout, MaskFile, Request
from .tree import Tree, stem_of

_KINDS = ("mask", "seg", "segmentation", "label", "labels", "ann", "annotation", "gt")
_MASK = re.compile(rf"(.+)\.(?:(?:{'|'.join(_KINDS)})\.(?:png|tiff?)|mask|seg)", re.IGNORECASE)


class WebDataset(Layout):
    format = "webdataset"

    def __init__(self, tree: Tree) -> None:
        hints = [f".{kind}" for kind in _KINDS]
        marked = [(name, files) for files in (tree.images, tree.others) for name in files.containing(*hints)]
        masks = {name: (found[1], files[name]) for name, files in marked if (found := _MASK.fullmatch(name))}
        masks = masks or {name: (stem_of(name), tree.images[name]) for name in self._pngs_beside_jpegs(tree.images)}
        self._masks = dict(masks.values())
        self.has_labels = bool(masks)
        kept = (
            item for item in tree.images.items() if item[0] not in masks and not item[0].endswith(".confidence.png")
        )
        self.images = Files(kept) if masks else tree.images
        self.stays_in_place = all(archive.url.lower().endswith(".tar") for archive in tree.archives)

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        are_tars = tree.archives and not any(archive.url.lower().endswith(".zip") for archive in tree.archives)
        return cls(tree) if are_tars and not request.masks else None

    def annotation(self, image: str) -> Annotation | None:
        keys = (stem := stem_of(image), image, re.sub(r"\.(image|img|rgb)$", "", stem))
        return next((MaskFile(self._masks[key]) for key in keys if key in self._masks), None)

    def _pngs_beside_jpegs(self, images: Files) -> list[str]:
        """`key.png` beside `key.jpg` is its mask, if the first such PNG has one channel."""
        pngs = [
            name
            for name in images.containing(".png")
            if any(f"{name[:-3]}{s}" in images for s in ("jpg", "jpeg", "webp"))
        ]
        try:
            with opened(images[pngs[0]].read() if pngs else b"") as first:
                if len(first.getbands()) == 1:
                    return pngs
        except BadImageError:
            return []
        self.notes = [
            *self.notes,
            f"{pngs[0]} and others are in colour, so they are taken as images. Masks end in .mask.png.",
        ]
        return []
