"""Boxes in Pascal VOC's XML: in its own layout, in a folder given as `--masks`, or beside their images."""

import posixpath
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from xml.etree import ElementTree

from ..ahead import map_ahead
from ..errors import UserError, listed
from .archives import File
from .boxes import Boxes
from .lists import ClassList, named_classes
from .source import Annotation, Layout, Request
from .tree import Tree, stem_of
from .voc import ListedSplits

MAX_XML_BYTES = 50_000_000


class VocBoxes(ListedSplits):
    format = "voc-xml"
    label = "XML file"

    def __init__(self, tree: Tree, files: dict[str, File]) -> None:
        self.tree, self._files = tree, files
        below = tree.below(["JPEGImages"])
        self.images = {name: tree.images[name] for name in below} if below else tree.images
        self.find_lists(r"ImageSets/Main/([^/_]+)\.txt")  # those with an underscore are for one class each
        self._by_base_name: dict[str, list[str]] = {}
        for name in files:
            self._by_base_name.setdefault(posixpath.basename(name)[:-4].casefold(), []).append(name)

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        others = (Tree(request.masks) if request.masks else tree).others
        files = {name: others[name] for name in others.containing(".xml") if name.lower().endswith(".xml")}
        return cls(tree, files) if files else None

    def annotation(self, image: str) -> Annotation | None:
        found = self._by_base_name.get(stem_of(posixpath.basename(image)).casefold(), [])
        shared = [len(set(name.split("/")[:-1]) & set(image.split("/")[:-1])) for name in found]
        nearest = [name for name, count in zip(found, shared, strict=True) if count == max(shared)]
        if len(nearest) > 1:
            raise UserError(f"{image} has several XML files: {listed(nearest)}. Keep one.")
        return self._parsed[nearest[0]] if nearest else None

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        """Those of all files, so that the splits agree."""
        return named_classes({label for own in self._parsed.values() if own for label, *_ in own.boxes})

    @cached_property
    def _parsed(self) -> dict[str, Boxes | None]:
        names = sorted(self._files, key=lambda name: (self._files[name].url, self._files[name].offset))
        files = [self._files[name] for name in names]
        threads = self.tree.location.threads if files[0].has_byte_range else 0
        return dict(zip(names, map_ahead(parse_xml, files, threads), strict=True))


class _NoDoctype(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        raise ValueError("it has a DOCTYPE, whose entities are never expanded")


def parse_xml(file: File) -> Boxes | None:
    """None for XML of another kind."""
    if file.size > MAX_XML_BYTES:
        raise UserError(f"{file} is larger than {MAX_XML_BYTES:,} bytes. Check that it is one image's annotation.")
    try:
        root = ElementTree.fromstring(file.read().lstrip(), ElementTree.XMLParser(target=_NoDoctype()))
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if root.tag != "annotation":
            return None
        width, height = (round(float(_text(root, f"size/{side}", "0"))) for side in ("width", "height"))
        boxes: Any = [
            (
                _text(element, "name"),
                tuple(float(_text(element, f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")),
                _text(element, "difficult", "0").lower() in ("1", "true"),
            )
            for element in root.iterfind("object")
        ]
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        raise UserError(f"{file} is not Pascal VOC XML: {error}. Mend or remove it.") from error
    return Boxes(file, (width, height) if width and height else None, boxes)


def _text(element: ElementTree.Element, path: str, default: str = "") -> str:
    if not (text := element.findtext(path, "").strip() or default):
        raise ValueError(f"an <{element.tag}> has no <{path}>")
    return text
