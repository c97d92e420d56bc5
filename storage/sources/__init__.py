"""Source formats. A reader returns a Source, or None where the files are not in its format."""

import re
from collections.abc import Callable

from ..errors import UserError, unknown
from ..location import Location
from ..masks import IGNORE, MAX_CLASSES, MaskRule
from .folders import read_folder, read_list
from .lists import parse_classes, read_text
from .source import Request, Source
from .tree import Tree

READERS: list[Callable[[Tree, Request], Source | None]] = []


def open_source(location: Location, request: Request) -> Source:
    """Work out the format, list the samples, and apply the user's classes and mappings."""
    tree = Tree(location)
    source = next(filter(None, (read(tree, request) for read in READERS)), None)
    source = source or (read_list if request.split_list else read_folder)(tree, request)
    if not source.entries:
        raise UserError(f"{location} holds no images. Check the path.")
    if source.is_labeled:
        _apply_classes(source, request)
    elif (request.classes or request.maps or request.ignore) and not request.unlabeled:
        raise UserError(f"Classes or mappings were given, and {location} has no masks. Add --masks, or --unlabeled.")
    return source


def _apply_classes(source: Source, request: Request) -> None:
    values, colours = dict(source.rule.values), dict(source.rule.colours)
    if request.classes:
        source.classes, numbered, listed_colours = parse_classes(read_text(request.classes), request.classes)
        if numbered:  # then a value without a line is an error, not the class at that position
            values = dict.fromkeys(range(len(numbered)), MAX_CLASSES + 1) | numbered
        colours |= listed_colours
    for mapping in [*request.maps, *(f"{value}=ignore" for value in request.ignore)]:
        found = re.fullmatch(r"\s*(\d+|#[0-9a-fA-F]{6})\s*=\s*(.+?)\s*", mapping)
        if not found:
            raise UserError(f"Cannot read the mapping '{mapping}'. Write FROM=TO, as in 255=1 or '#ff0000=car'.")
        if found[1].startswith("#"):
            colours[int(found[1][1:], 16)] = _class_id(found[2], source.classes)
        else:
            values[int(found[1])] = _class_id(found[2], source.classes)
    source.rule = MaskRule(len(source.classes) or MAX_CLASSES, values, colours)


def _class_id(text: str, classes: list[str]) -> int:
    count = len(classes) or MAX_CLASSES
    if text.lower() in ("ignore", str(IGNORE)):
        return IGNORE
    if text.isdecimal():
        if int(text) >= count:
            raise UserError(f"--map cannot map to {text}: the classes are 0 to {count - 1}.")
        return int(text)
    if text not in classes:
        raise unknown("class", text, [*classes, "ignore"])
    return classes.index(text)
