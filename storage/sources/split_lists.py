"""Choosing images and masks by `--list`."""

from ..errors import UserError
from .lists import ListLine, parse_split, read_text
from .source import Annotation, Entry, Layout, MaskFile, Request
from .tree import Finder, Tree, stem_of


def listed_entries(tree: Tree, layout: Layout, request: Request) -> list[Entry]:
    if request.split or not request.split_list:
        raise UserError("--list and --split both choose the images. Give one of them.")
    known, anywhere = Finder(layout.images), Finder(tree.images)
    has_folder = request.masks and layout.has_masks and not request.masks.name.endswith(".json")
    in_masks = Finder(Tree(request.masks, tree.endings).images) if request.masks and has_folder else None

    def annotation(line: ListLine, name: str, own: Annotation | None) -> Annotation | None:
        """A listed mask that exists is used. One that does not is made from the format's own, if it renumbers."""
        if line.mask is None or (not layout.has_masks and line.mask.lower().endswith(".xml")):
            return own
        if not layout.has_masks:
            raise UserError(f"{line.origin}: list the image alone. Its {layout.label} gives the label.")
        above = name[: len(name) - len(line.image)] if name.casefold().endswith(line.image.casefold()) else ""
        for finder, path in ((in_masks, line.mask), (anywhere, above + line.mask), (anywhere, line.mask)):
            found = [m for m in finder.matches(path) if finder.files[m] != tree.images.get(name)] if finder else []
            # A file deeper down than its listed path might be another split's, unless the format pairs it too.
            found = [
                m for m in found if finder and (m.count("/") == path.count("/") or MaskFile(finder.files[m]) == own)
            ]
            if finder and len(found) == 1:
                return MaskFile(finder.files[found[0]])
        if own and layout.format in ("coco", "cityscapes"):
            return own
        raise UserError(
            f"{line.origin}: there is no '{line.mask}' in {request.masks or tree.location}. Paths are relative to it."
        )

    entries: dict[str, Entry] = {}
    for line in parse_split(read_text(request.split_list), request.split_list):
        finder, path = known, line.image
        if not known.matches(path):
            # A list of the masks' names has their suffix, and not the images'.
            is_renamed = not anywhere.matches(path) and known.matches(stem_of(path))
            finder, path = (known, stem_of(path)) if is_renamed else (anywhere, path)
        name = finder.one(path, line.origin, tree.location)
        own = layout.annotation(name) if finder is known and not request.unlabeled else None
        entry = Entry(name, finder.files[name], None if request.unlabeled else annotation(line, name, own))
        if entries.setdefault(name, entry) != entry:
            raise UserError(f"{line.origin}: {name} is listed again with another mask. Keep one of the lines.")
    layout.notes = []  # the list says which images are meant
    return list(entries.values())
