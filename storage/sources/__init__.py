"""Source formats. Each is a Layout in a file of its own, and a line in LAYOUTS."""

from ..errors import UserError, listed, unknown
from ..location import Location
from .ade20k import Ade20k
from .cityscapes import Cityscapes
from .classes import mask_rule
from .coco import Coco
from .folders import SiblingFolders, plain_folders
from .lists import parse_split, read_text
from .source import Entry, Layout, MaskFile, Request, Source
from .tree import Finder, Tree
from .voc import Voc
from .webdataset import WebDataset

LAYOUTS = (Cityscapes, Voc, Ade20k, SiblingFolders, Coco, WebDataset)  # the first that recognises the files reads them


def open_source(location: Location, request: Request, any_split: bool = False) -> Source:
    """Work out the format, choose the images, and find their annotations and classes."""
    tree = Tree(location)
    layout = next(filter(None, (kind.detect(tree, request) for kind in LAYOUTS)), None) or plain_folders(tree, request)
    if request.split_list:
        entries = _listed_entries(tree, layout, request)
    else:
        names = layout.images if any_split else _split(layout, request, location)
        entries = [Entry(n, layout.images[n], None if request.unlabeled else layout.annotation(n)) for n in names]
    if not entries:
        raise UserError(f"{location} holds no images. Check the path.")

    unmasked = [entry.name for entry in entries if entry.annotation is None]
    wants_masks = not request.unlabeled and (request.masks or request.classes or request.maps or request.ignore)
    if unmasked and (wants_masks or len(unmasked) < len(entries)):
        raise UserError(
            f"{len(unmasked)} of {len(entries)} images have no mask in {request.masks or location}: "
            f"{listed(unmasked)}. Give each a mask of its name in --masks, name the labelled ones in a --list, "
            "or pass --unlabeled."
        )
    source = Source(layout.format, _in_reading_order(entries), layout.stays_in_place, [])
    if source.is_labeled:
        annotations = [entry.annotation for entry in source.entries if entry.annotation]
        source.classes, source.rule = mask_rule(layout, annotations, request)
    source.notes += layout.notes
    if tree.unopened:
        source.notes.append(f"{location} has loose images, so its archives are left out: {listed(tree.unopened)}.")
    return source


def _split(layout: Layout, request: Request, location: Location) -> list[str]:
    splits = layout.splits()
    if request.split is None:
        if len(splits) > 1:
            raise UserError(f"{location} has the splits {', '.join(splits)}. Choose one with --split.")
        return list(dict.fromkeys(layout.split(splits[0]))) if splits else list(layout.images)
    if not any(splits):
        raise UserError(f"{location} has no splits to choose from. Leave --split out, or use --list.")
    asked = request.split.lower()
    found = [s for s in splits if s.lower() == asked] or [s for s in splits if s.lower().rstrip("0123456789") == asked]
    found = found or [split for split in splits if split.lower() in (f"{asked}ing", f"{asked}idation", f"{asked}id")]
    if len(found) != 1:
        raise unknown("split", request.split, splits)
    return list(dict.fromkeys(layout.split(found[0])))


def _listed_entries(tree: Tree, layout: Layout, request: Request) -> list[Entry]:
    """A listed mask that exists is used. One that does not is made from the format's own annotations, if it has any."""
    if request.split or not request.split_list:
        raise UserError("--list and --split both choose the images. Give one of them.")
    known, anywhere = Finder(layout.images), Finder(tree.images)
    masks = Finder(Tree(request.masks).images) if request.masks and layout.format == "folder" else anywhere
    entries: dict[str, Entry] = {}
    for origin, image, mask in parse_split(read_text(request.split_list), request.split_list):
        finder = known if known.matches(image) else anywhere
        name, annotation = finder.one(image, origin, tree.location), None
        if not request.unlabeled:
            mask_finder = next((f for f in (masks, anywhere) if mask and f.matches(mask)), None)
            if finder is known and not mask_finder and (not mask or layout.format in ("coco", "cityscapes")):
                annotation = layout.annotation(name)
            if mask and not annotation:
                mask_finder = mask_finder or masks
                annotation = MaskFile(mask_finder.files[mask_finder.one(mask, origin, request.masks or tree.location)])
        entry = Entry(name, finder.files[name], annotation)
        if entries.setdefault(name, entry) != entry:
            raise UserError(f"{origin}: {name} is listed again with another mask. Keep one of the lines.")
    return list(entries.values())


def _in_reading_order(entries: list[Entry]) -> list[Entry]:
    """Tars are read from front to back. Masks in a compressed one are read now, in a pass of their own."""
    files = {
        e.annotation.file for e in entries if isinstance(e.annotation, MaskFile) and e.annotation.file.is_sequential
    }
    ahead = {MaskFile(file): MaskFile(file, file.read()) for file in sorted(files, key=lambda f: (f.url, f.offset))}
    if ahead:
        entries = [e._replace(annotation=ahead.get(e.annotation, e.annotation)) for e in entries]  # type: ignore
    if entries[0].image.member and not entries[0].image.url.lower().endswith(".zip"):
        entries.sort(key=lambda entry: (entry.image.url, entry.image.offset))
    return entries
