"""A user's own data: a folder of images with an optional folder of masks, or a split list."""

from ..errors import UserError
from .lists import parse_split, read_text
from .source import Entry, MaskFile, Request, Source, pair
from .tree import File, Tree, by_stem, stem_of


def read_folder(tree: Tree, request: Request) -> Source:
    images = tree.images()
    if request.masks is None or request.unlabeled:
        return Source("folder", [Entry(name, file) for name, file in images.items()])
    masks = Tree(request.masks).images()
    if request.masks == tree.location:  # side by side: a.jpg and a.png
        masks = {name: file for name, file in masks.items() if name.lower().endswith(".png")}
    mask_files = set(masks.values())
    images = {name: file for name, file in images.items() if file not in mask_files}
    source = Source("folder", pair(images, masks, request.masks))
    if spare := len(mask_files - {e.annotation.file for e in source.entries if isinstance(e.annotation, MaskFile)}):
        source.notes.append(f"{spare} masks in {request.masks} have no image of the same name and were left out.")
    return source


def read_list(tree: Tree, request: Request) -> Source:
    assert request.split_list is not None
    finder = _Finder(tree)
    images: dict[str, File] = {}
    masks: dict[str, File] = {}
    lines = parse_split(read_text(request.split_list), request.split_list)
    mask_finder = _Finder(Tree(request.masks)) if request.masks and not request.unlabeled else finder
    for origin, image, mask in lines:
        name, images[name] = finder.find(image, origin)
        if request.unlabeled:
            continue
        if (mask is None) != (lines[0].mask is None):
            raise UserError(f"{origin}: some lines name a mask and some do not. Add the masks, or pass --unlabeled.")
        if mask or request.masks:
            file = mask_finder.find(mask or stem_of(name), origin)[1]
            if masks.setdefault(name, file) != file:
                raise UserError(f"{origin}: {name} is listed again with another mask. Keep one of the lines.")
    source = Source("list", [Entry(n, file, MaskFile(masks[n]) if masks else None) for n, file in images.items()])
    if repeats := len(lines) - len(images):
        source.notes.append(f"{repeats} lines of {request.split_list} repeat an image; each is packed once.")
    return source


class _Finder:
    """Finds a listed path as typed, or else in another letter case or without its suffix."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._stems: dict[str, list[str]] | None = None

    def find(self, path: str, origin: str) -> tuple[str, File]:
        files = self._tree.files
        if path in files:
            return path, files[path]
        self._stems = self._stems or by_stem(self._tree.images())
        folded = path.casefold()
        found = [name for name in self._stems.get(stem_of(folded), []) if name.casefold() == folded]
        found = found or self._stems.get(folded, [])
        if len(found) != 1:
            problem = f"could be any of {', '.join(found)}" if found else "is not"
            raise UserError(f"{origin}: '{path}' {problem} in {self._tree.location}. Paths are relative to it.")
        return found[0], files[found[0]]
