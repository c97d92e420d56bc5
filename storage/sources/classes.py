"""From a format's conventions and the user's `--classes`, `--map` and `--ignore` to one rule for reading masks."""

import re
from collections.abc import Sequence

from ..errors import UserError, unknown
from ..masks import IGNORE, MAX_CLASSES, MaskRule
from .lists import parse_classes, read_text
from .source import Annotation, Layout, Request


def mask_rule(layout: Layout, annotations: Sequence[Annotation], request: Request) -> tuple[list[str], MaskRule]:
    if request.classes:
        names, values, colours = parse_classes(read_text(request.classes), request.classes)
        if layout.renumbers and not values and len((own := layout.classes(annotations)).names) == len(names):
            values = own.values  # the file only renames the format's classes
    else:
        names, values, colours = layout.classes(annotations)
    for mapping in [*request.maps, *(f"{value}=ignore" for value in request.ignore)]:
        found = re.fullmatch(r"\s*(-?\d+|#[0-9a-fA-F]{6})\s*=\s*(.+?)\s*", mapping)
        if not found:
            raise UserError(f"Cannot read the mapping '{mapping}'. Write FROM=TO, as in 255=1 or '#ff0000=car'.")
        if found[1].startswith("#"):
            colours[int(found[1][1:], 16)] = _class_id(found[2], names)
        else:
            values[int(found[1])] = _class_id(found[2], names)
    return names, MaskRule(len(names) or MAX_CLASSES, values, colours)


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
