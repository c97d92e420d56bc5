"""Other people's WebDataset tars. Members pair up by name, so neither their order nor dots in names matter."""

import re

from ..errors import BadImageError
from ..images import opened
from .archives import File
from .source import Annotation, Layout, MaskFile, Request
from .tree import Tree, stem_of

_MASK = re.compile(r"(.+)\.(?:(?:mask|seg|segmentation|label|labels|ann|annotation|gt)\.(?:png|tiff?)|mask|seg)")


class WebDataset(Layout):
    format = "webdataset"

    def __init__(self, tree: Tree) -> None:
        masks = {name: found[1] for name in tree.files if (found := _MASK.fullmatch(name.lower()))}
        masks = {name: name[: len(key)] for name, key in masks.items()} or _pngs_beside_jpegs(tree.images)
        self._masks = {key: tree.files[name] for name, key in masks.items()}
        self.images = {n: f for n, f in tree.images.items() if n not in masks and not n.endswith(".confidence.png")}
        self.stays_in_place = all(file.has_byte_range for file in self.images.values())

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        are_tars = tree.archives and not any(archive.url.lower().endswith(".zip") for archive in tree.archives)
        return cls(tree) if are_tars and not request.masks else None

    def annotation(self, image: str) -> Annotation | None:
        stem = stem_of(image)
        file = (
            self._masks.get(stem) or self._masks.get(image) or self._masks.get(re.sub(r"\.(image|img|rgb)$", "", stem))
        )
        return MaskFile(file) if file else None


def _pngs_beside_jpegs(images: dict[str, File]) -> dict[str, str]:
    """`key.png` beside `key.jpg` is its mask, if the first such PNG has one channel."""
    keys = {stem_of(name) for name in images if not name.lower().endswith(".png")}
    pngs = {name: stem_of(name) for name in images if name.lower().endswith(".png") and stem_of(name) in keys}
    try:
        with opened(images[next(iter(pngs))].read() if pngs else b"") as first:
            return pngs if len(first.getbands()) == 1 else {}
    except BadImageError:
        return {}
