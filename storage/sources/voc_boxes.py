"""Boxes in Pascal VOC's XML: in its own layout, in a folder given as `--masks`, or beside their images."""

import posixpath
from collections import Counter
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
from .tree import Tree, grouped
from .voc import ListedSplits

MAX_XML_BYTES = 50_000_000
_KINDS_OF_FILE = ("jpegimages", "images", "imgs", "img", "annotations", "annots", "labels", "xml", "xmls")


class VocBoxes(ListedSplits):
    format = "voc-xml"
    label, has_masks = "XML file", False

    def __init__(self, tree: Tree, files: dict[str, File]) -> None:
        self.tree, self._files = tree, files
        below = tree.below(["JPEGImages"])
        self.images = {name: tree.images[name] for name in below} if below else tree.images
        self.find_lists(r"ImageSets/Main/([^/_]+)\.txt")  # those with an underscore are for one class each
        self._by_place = grouped(files, _place)
        self._by_base_name = grouped(files, _base_name)
        self._images_so_named = Counter(map(_base_name, self.images))

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        others = (Tree(request.masks) if request.masks else tree).others
        files = {name: others[name] for name in others.containing(".xml") if name.lower().endswith(".xml")}
        return cls(tree, files) if files else None

    def annotation(self, image: str) -> Annotation | None:
        """The file in the same place, or else the only one of its name, if no other image has that name."""
        found = self._by_place.get(_place(image), [])
        if not found and self._images_so_named[_base_name(image)] == 1:
            found = self._by_base_name.get(_base_name(image), [])
        if len(found) > 1:
            raise UserError(f"{image} has several XML files: {listed(found)}. Keep one.")
        return self._parsed[found[0]] if found else None

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        """Those of all files, so that the splits agree."""
        return named_classes({label for own in self._parsed.values() if own for label, *_ in own.boxes})

    @cached_property
    def _parsed(self) -> dict[str, Boxes | None]:
        names = sorted(self._files, key=lambda name: (self._files[name].url, self._files[name].offset))
        files = [self._files[name] for name in names]
        threads = self.tree.location.threads if files[0].has_byte_range else 0
        return dict(zip(names, map_ahead(parse_xml, files, threads), strict=True))


def _base_name(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0].casefold()


def _place(name: str) -> str:
    """Without the folders that only keep images and annotations apart."""
    folders = (part for part in name.casefold().split("/")[:-1] if part not in _KINDS_OF_FILE)
    return "/".join([*folders, _base_name(name)])


def parse_xml(file: File) -> Boxes | None:
    """None for XML of another kind."""
    if file.size > MAX_XML_BYTES:
        raise UserError(f"{file} is larger than {MAX_XML_BYTES:,} bytes. Check that it is one image's annotation.")
    try:
        if b"<!DOCTYPE" in (data := file.read()).replace(b"\0", b""):  # in UTF-16 too
            raise ValueError("it has a DOCTYPE, whose entities are never expanded")
        root = ElementTree.fromstring(data.lstrip())
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if root.tag != "annotation":
            return None
        width, height = (round(side) for side in _numbers(root, "size", ("width", "height"), "0"))
        boxes: Any = [
            (
                _text(element, "name"),
                _numbers(element, "bndbox", ("xmin", "ymin", "xmax", "ymax")),
                _text(element, "difficult", "0").lower() in ("1", "true"),
            )
            for element in root.findall("object")
        ]
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        raise UserError(f"{file} is not Pascal VOC XML: {error}. Mend or remove it.") from error
    return Boxes(file, (width, height) if width and height else None, boxes)


def _numbers(parent: ElementTree.Element, group: str, tags: Sequence[str], default: str = "") -> tuple[float, ...]:
    """By one tag at a time: ElementTree follows a longer path in Python, ten times as slowly."""
    element = parent.find(group)
    return tuple([float(_text(parent if element is None else element, tag, default)) for tag in tags])


def _text(element: ElementTree.Element, tag: str, default: str = "") -> str:
    if not (text := element.findtext(tag, "").strip() or default):
        raise ValueError(f"an <{element.tag}> has no <{tag}>")
    return text
