"""Source formats. Each is a Layout in a file of its own, and a line in LAYOUTS."""

from collections.abc import Iterable
from dataclasses import replace

from ..errors import UserError, listed, unknown
from ..location import Location
from ..tasks import KINDS
from ..volumes import ENDINGS
from .ade20k import Ade20k
from .boxes import Boxes, empty_boxes
from .cityscapes import Cityscapes
from .class_folders import ClassFolders
from .classes import mask_rule, name_rule
from .coco import Coco, CocoBoxes
from .files import Files
from .folders import Folders, SiblingFolders, mask_lookalikes, plain_folders
from .pairs import Pairs
from .source import Entry, Layout, MaskFile, Request, Source
from .split_lists import listed_entries
from .tree import Tree
from .voc import Voc
from .voc_boxes import VocBoxes
from .volumes import VolumeFolders
from .webdataset import WebDataset

LAYOUTS = {  # the first that recognises the files reads them
    "segmentation": (Cityscapes, Voc, Ade20k, SiblingFolders, Coco, WebDataset),
    "change": (Pairs,),
    "medical": (VolumeFolders,),
    "classification": (ClassFolders,),
    "detection": (CocoBoxes, VocBoxes),
}
_EXPECTED = {
    "classification": "Put each class's images in a folder",
    "detection": "Give VOC XML files, or a COCO JSON as --masks FILE.json",
}
_UNREADABLE = (".heic", ".heif", ".jp2", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".exr", ".dcm", ".psd")


def open_source(location: Location, request: Request, task: str, any_split: bool = False) -> Source:
    """Work out the format, choose the images, and find their annotations and classes."""
    tree = Tree(location, ENDINGS) if KINDS[task].has_volumes else Tree(location)
    # A pool that nothing chooses from needs no layout of labels, and may be too large to look for one in.
    is_pool = request.unlabeled and any_split and not KINDS[task].has_masks
    layout = None if is_pool else _detect(tree, request, task)
    if layout is None and not KINDS[task].has_masks:
        may_have_labels = any(tree.others.containing(".json", ".txt", ".csv", ".xml", ".yaml"))
        if not request.unlabeled and (request.masks or request.classes or request.split or may_have_labels):
            raise UserError(
                f"{request.masks or location} holds no labels for {task}. {_EXPECTED[task]}, or pass --unlabeled."
            )
        layout = _detect(tree, request := replace(request, unlabeled=True, masks=None), "segmentation")
    layout = layout or plain_folders(tree, request)
    names = None if any_split or request.split_list else _split(layout, request, location)
    wants_masks = not request.unlabeled and bool(request.masks or request.classes or request.maps or request.ignore)
    if request.split_list:
        source = _checked(listed_entries(tree, layout, request), layout, request, wants_masks, location)
    elif names is None and (request.unlabeled or not (layout.has_labels or wants_masks)):
        source = _pool(tree, layout, request)
    else:
        annotation = (lambda name: None) if request.unlabeled else layout.annotation
        entries = [
            Entry(name, layout.images[name], annotation(name)) for name in (layout.images if names is None else names)
        ]
        wants_masks |= not request.unlabeled and layout.format == "folder"
        source = _checked(entries, layout, request, wants_masks, location)
        if names is None and source.is_labeled and isinstance(layout, Folders):
            used = {entry.annotation for entry in entries}
            if unused := [name for name, file in layout.masks.items() if MaskFile(file) not in used]:
                source.notes.append(f"{len(unused)} masks belong to no image and are left out: {listed(unused)}.")
    if not source.count:
        raise UserError(f"{location} holds no images. Check the path.")

    source.entries = layout.completed(source.entries)
    source.notes += layout.notes
    if tree.unopened:
        source.notes.append(f"{location} has loose images, so its archives are left out: {listed(tree.unopened)}.")
    if unreadable := [name for name in tree.others.containing(*_UNREADABLE) if name.lower().endswith(_UNREADABLE)]:
        source.notes.append(f"{len(unreadable)} files are in image formats that cannot be read: {listed(unreadable)}.")
    return source


def _detect(tree: Tree, request: Request, task: str) -> Layout | None:
    return next(filter(None, (kind.detect(tree, request) for kind in LAYOUTS[task])), None)


def _pool(tree: Tree, layout: Layout, request: Request) -> Source:
    """All the images and no masks. This is the case that may have millions of entries, so it never lists them."""
    if not request.unlabeled and (masks := mask_lookalikes(tree)):
        raise UserError(
            f"{tree.location} seems to hold masks that belong to no image: {listed(masks, 3)}. Give the images' folder "
            "with --masks DIR, or pass --unlabeled to pack every picture in it as an image."
        )
    images = layout.images
    files: Iterable = images.in_tar_order() if tree.archives and isinstance(images, Files) else images.items()
    return Source(layout.format, (Entry(*file) for file in files), len(images), False, layout.stays_in_place)


def _checked(entries: list[Entry], layout: Layout, request: Request, wants_masks: bool, location: Location) -> Source:
    unmasked = [entry.name for entry in entries if entry.annotation is None]
    if unmasked and (wants_masks or len(unmasked) < len(entries)):
        raise UserError(
            f"{len(unmasked)} of {len(entries)} images have no {layout.label} in {request.masks or location}: "
            f"{listed(unmasked)}. Give each its {layout.label}, name the labelled ones in a --list, "
            "or pass --unlabeled."
        )
    entries = _in_reading_order(entries)
    source = Source(layout.format, entries, len(entries), not unmasked, layout.stays_in_place)
    if annotations := [entry.annotation for entry in entries if entry.annotation]:
        source.classes, source.rule = (mask_rule if layout.has_masks else name_rule)(layout, annotations, request)
        source.notes += empty_boxes([own for own in annotations if isinstance(own, Boxes)])
    return source


def _split(layout: Layout, request: Request, location: Location) -> list[str] | None:
    """The chosen images, or None for all of them."""
    splits = layout.splits()
    if request.split is None:
        if len(splits) > 1:
            raise UserError(f"{location} has the splits {', '.join(splits)}. Choose one with --split.")
        if not splits or request.unlabeled or not layout.names_its_images:
            return None
        names = list(dict.fromkeys(layout.split(splits[0])))
        if others := sorted(layout.photographs() - set(names)):
            layout.notes = [
                *layout.notes,
                f"{len(others)} images are not in the annotations and are left out: {listed(others)}.",
            ]
        return names
    if not any(splits):
        raise UserError(f"{location} has no splits to choose from. Leave --split out, or use --list.")
    asked = request.split.lower()
    found = [s for s in splits if s.lower() == asked] or [s for s in splits if s.lower().rstrip("0123456789") == asked]
    found = found or [split for split in splits if split.lower() in (f"{asked}ing", f"{asked}idation", f"{asked}id")]
    if len(found) != 1:
        raise unknown("split", request.split, splits)
    return list(dict.fromkeys(layout.split(found[0])))


def _in_reading_order(entries: list[Entry]) -> list[Entry]:
    """Tars are read from front to back. Masks in a compressed one are read now, in a pass of their own."""
    files = {
        e.annotation.file for e in entries if isinstance(e.annotation, MaskFile) and e.annotation.file.is_sequential
    }
    ahead = {MaskFile(file): MaskFile(file, file.read()) for file in sorted(files, key=lambda f: (f.url, f.offset))}
    if ahead:
        entries = [e._replace(annotation=ahead.get(e.annotation, e.annotation)) for e in entries]  # type: ignore
    if entries and entries[0].image.member and not entries[0].image.url.lower().endswith(".zip"):
        entries.sort(key=lambda entry: (entry.image.url, entry.image.offset))
    return entries
