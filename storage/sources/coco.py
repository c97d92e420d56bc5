"""COCO's layout and its JSON documents, for instance masks, panoptic masks or boxes."""

import codecs
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property

import msgspec

from ..errors import UserError, listed
from ..images import MAX_BYTES
from ..masks import IGNORE, MAX_CLASSES
from ..tasks import KINDS
from .archives import File
from .boxes import Boxes
from .coco_masks import Instances, Panoptic
from .folders import SPLIT_NAME
from .lists import ClassList
from .source import Annotation, Layout, Request
from .tree import Finder, Tree, safe_name

_ANNOTATIONS = re.compile(
    r"(?:.*/)?(?:(?:instances|panoptic)_(?!coco_categories)([^/]+)|_?annotations(?:\.coco)?)\.json"
)
_BOX = msgspec.json.Decoder(tuple[float, float, float, float], strict=False)
_LEAST_SCORE = KINDS["detection"].threshold  # a model's fainter guesses are no labels
_NO_OUTLINE = (b"", b"[]", b"null")


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str
    width: int
    height: int


class _Segment(msgspec.Struct, gc=False):
    id: int
    category_id: int


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int = -1
    iscrowd: int | bool = 0
    segmentation: msgspec.Raw = msgspec.Raw()  # left as text: parsed, COCO's outlines take gigabytes
    bbox: msgspec.Raw = msgspec.Raw()
    score: float | None = None
    file_name: str = ""
    segments_info: list[_Segment] | None = None


class _Category(msgspec.Struct):
    id: int
    name: str


class _Info(msgspec.Struct):
    ignore_uncovered: bool = False  # our exports', in which the first class has regions like any other


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]
    info: _Info | list | str | None = None


class Coco(Layout):
    format = "coco"
    names_its_images = names_its_classes = True

    def __init__(self, tree: Tree, masks: Tree, documents: dict[str, File]) -> None:
        self._tree, self._masks, self._documents = tree, masks, documents
        self.images = tree.images
        self._read = cache(self._read_split)
        self._names: list[str] = []

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        masks = tree
        if request.masks and request.masks.name.lower().endswith(".json"):
            file = File(request.masks.url, *request.masks.stat()[1:])
            return cls(tree, Tree(request.masks.parent) if "panoptic" in request.masks.name else tree, {"": file})
        if request.masks and ("annotations" in request.masks.name.lower()):
            masks = Tree(request.masks)
        elif request.masks:
            return None
        found = {
            n: m for n in masks.others.containing(".json") if n.endswith(".json") and (m := _ANNOTATIONS.fullmatch(n))
        }
        # In reverse order of name, so that `instances` replaces `panoptic` where a split has both.
        by_split = {
            found[n][1] or posixpath.basename(posixpath.dirname(n)): masks.others[n] for n in sorted(found)[::-1]
        }
        return (
            cls(tree, masks, by_split)
            if by_split and (request.split or not request.unlabeled or len(by_split) > 1)
            else None
        )

    def splits(self) -> list[str]:
        folders = {folder for name in self.images for folder in name.split("/")[-2:-1] if SPLIT_NAME.fullmatch(folder)}
        if "" in self._documents:
            return [""]
        # An archive of annotations holds splits whose images the user may not have fetched.
        return sorted(folders | (self._documents.keys() if folders.isdisjoint(self._documents) else set()))

    def split(self, name: str) -> list[str]:
        if name in self._documents:
            return list(self._read(name))
        return [image for image in self.images if image.split("/")[-2:-1] == [name]]

    def photographs(self) -> set[str]:
        return {name for name in self.images if "panoptic" not in name}

    def annotation(self, image: str) -> Annotation | None:
        folder = posixpath.basename(posixpath.dirname(image))
        if SPLIT_NAME.fullmatch(folder) and folder not in self._documents and "" not in self._documents:
            return None
        splits = [folder] if folder in self._documents else self._documents
        return next((found for split in splits if (found := self._read(split).get(image))), None)

    def classes(self, annotations: Sequence[Annotation]) -> ClassList:
        if not self._names:  # the list names mask files, and the smallest document will do for the classes
            self._name_classes(_parse(file := min(self._documents.values(), key=lambda file: file.size)), file)
        return ClassList(self._names, {value: value for value in (*range(len(self._names)), IGNORE)}, {})

    def _read_split(self, split: str) -> dict[str, Annotation]:
        file = self._documents[split]
        document = _parse(file)
        class_ids = self._name_classes(document, file)
        by_image: dict[str, list[_Annotation]] = {str(image.id): [] for image in document.images}
        sure = [own for own in document.annotations if not 0 < (own.score or 0) < _LEAST_SCORE]
        if faint := len(document.annotations) - len(sure):
            self.notes = [*self.notes, f"{faint} annotations in {file} score under {_LEAST_SCORE} and are left out."]
        for annotation in sure:
            by_image.get(str(annotation.image_id), []).append(annotation)
        if orphans := len(sure) - sum(map(len, by_image.values())):
            self.notes = [
                *self.notes,
                f"{orphans} annotations in {file} belong to none of its images and are left out.",
            ]
        finder, found, missing = Finder(self.images), {}, []
        base_names = Counter(re.split(r"[/\\]", image.file_name)[-1] for image in document.images)
        for image in document.images:
            path = safe_name(image.file_name.lstrip("/"), str(file))
            names = finder.matches(f"{split}/{path}" if split else path) or finder.matches(path)
            names = names or (finder.matches(base) if base_names[base := posixpath.basename(path)] == 1 else [])
            if len(names) != 1:
                missing.append(path)
                continue
            if names[0] in found:
                raise UserError(f"{file} has two entries for {names[0]}, of which one is {path}. Keep one.")
            try:
                found[names[0]] = self._of_image(file, image, by_image[str(image.id)], class_ids)
            except (KeyError, ValueError) as error:
                cause = f"the category {error} is not defined" if isinstance(error, KeyError) else error
                raise UserError(f"{file} cannot give a {self.label} for {path}: {cause}. Mend or remove it.") from error
        if not found:
            raise UserError(f"None of the images that {file} names is in {self._tree.location}: {listed(missing)}.")
        if missing:
            self.notes = [
                *self.notes,
                f"{len(missing)} images that {file} names are absent or ambiguous: {listed(missing)}.",
            ]
        return found

    def _of_image(self, file: File, image: _Image, own: list[_Annotation], class_ids: dict[int, int]) -> Annotation:
        if own and own[0].segments_info is not None:
            (panoptic,), pngs = own, self._pngs
            png = pngs.files[pngs.one(safe_name(panoptic.file_name, str(file)), str(file), self._masks.location)]
            return Panoptic(file, png, {s.id: class_ids[s.category_id] for s in panoptic.segments_info or ()})
        if self._is_panoptic:
            raise ValueError("it has no annotation")
        shapes = [(class_ids[a.category_id], bool(a.iscrowd), bytes(a.segmentation)) for a in own]
        if any(text in _NO_OUTLINE for *_, text in shapes):
            raise ValueError("an object has a box and no segmentation (for boxes, pass --task detection)")
        return Instances(file, (image.width, image.height), shapes, self._ground)

    @cached_property
    def _pngs(self) -> Finder:
        return Finder({name: file for name, file in self._masks.images.items() if name.lower().endswith(".png")})

    def _name_classes(self, document: _Document, file: File) -> dict[int, int]:
        """Category id to class id: in the order of the ids, after a background for instances."""
        categories = sorted(document.categories, key=lambda category: category.id)
        names = [category.name for category in categories]
        self._is_panoptic = any(annotation.segments_info is not None for annotation in document.annotations[:1])
        is_marked = isinstance(document.info, _Info) and document.info.ignore_uncovered
        self._ground = IGNORE if self._is_panoptic or is_marked else 0
        first = 0 if self._ground == IGNORE or (names and KINDS["segmentation"].has_background(names)) else 1
        self._names = ["background"] * first + names
        if len(self._names) > MAX_CLASSES:
            raise UserError(f"{file} has {len(names)} categories, and a mask holds {MAX_CLASSES} classes. Merge some.")
        return {category.id: number for number, category in enumerate(categories, first)}


class CocoBoxes(Coco):
    label, has_masks = "list of boxes", False

    def _of_image(self, file: File, image: _Image, own: list[_Annotation], class_ids: dict[int, int]) -> Annotation:
        boxes = []
        for annotation in own:
            try:
                left, top, width, height = _BOX.decode(annotation.bbox)
            except msgspec.DecodeError:
                raise ValueError("an object has no bbox of four numbers") from None
            name = self._names[class_ids[annotation.category_id]]
            boxes.append((name, (left, top, left + width, top + height), bool(annotation.iscrowd)))
        return Boxes(file, (image.width, image.height), boxes)

    def _name_classes(self, document: _Document, file: File) -> dict[int, int]:
        categories = sorted(document.categories, key=lambda category: category.id)
        spellings = {own.name.strip().casefold(): own.name.strip() for own in categories}  # Roboflow repeats names
        self._names, numbers = list(spellings.values()), {name: number for number, name in enumerate(spellings)}
        return {category.id: numbers[category.name.strip().casefold()] for category in categories}


def _parse(file: File) -> _Document:
    if file.size > MAX_BYTES:
        raise UserError(f"{file} is larger than {MAX_BYTES:,} bytes. Split it, and pack the parts one after another.")
    try:
        return msgspec.json.decode(file.read().removeprefix(codecs.BOM_UTF8), type=_Document, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{file} is not COCO annotations in UTF-8 JSON: {error}.") from error
