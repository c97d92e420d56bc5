"""From a format's conventions and the user's `--classes`, `--map` and `--ignore` to one rule for reading masks."""

import re
from collections.abc import Sequence

from ..errors import UserError, listed, unknown
from ..masks import IGNORE, MAX_CLASSES, MaskRule
from .lists import ClassList, parse_classes, read_text
from .source import Annotation, Layout, Request

MAX_NAMED = 100_000  # classes of boxes or of whole images


def name_rule(layout: Layout, annotations: Sequence[Annotation], request: Request) -> tuple[list[str], MaskRule]:
    """For labels that name their class. `--classes` gives the order, and any that this source lacks."""
    if request.maps or request.ignore:
        raise UserError("--map and --ignore apply to the values in masks. Leave them out.")
    file = request.classes
    names = (parse_classes(read_text(file), file, False) if file else layout.classes(annotations)).names
    ids = {name.casefold(): number for number, name in enumerate(names)}
    if not 0 < len(ids) == len(names) <= MAX_NAMED:
        raise UserError(
            f"{file or 'The source'} has {len(names)} classes ({listed(names)}). It needs 1 to {MAX_NAMED:,}, whose "
            "names differ in more than letter case."
        )
    return names, MaskRule(len(names), names=ids)


def mask_rule(layout: Layout, annotations: Sequence[Annotation], request: Request) -> tuple[list[str], MaskRule]:
    if request.classes:
        names, values, colours = parse_classes(read_text(request.classes), request.classes)
        if layout.names_its_classes and not values:
            values = _matched(layout.classes(annotations), names, request)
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
    return names, MaskRule(len(names) or MAX_CLASSES, values, colours, is_binary=layout.is_binary and len(names) == 2)


def _matched(own: ClassList, names: list[str], request: Request) -> dict[int, int]:
    """Stored values to the user's classes, where the format has classes of its own: by name, or else by position."""
    theirs = {name.casefold(): number for number, name in enumerate(names)}
    numbers = [theirs.get(name.casefold()) for name in own.names]
    if own.names[0] == "background" and numbers[0] is None and 0 not in numbers:
        numbers[0] = 0  # under another name
    if None not in numbers:
        stored = own.values or {value: value for value in range(len(own.names))}
        return {value: numbers[n] if n < len(numbers) else n for value, n in stored.items()}  # type: ignore
    if len(names) == len(own.names) and all(number in (None, position) for position, number in enumerate(numbers)):
        return own.values
    if not request.maps:
        raise UserError(
            f"{request.classes} does not fit the source's own {len(own.names)} classes ({listed(own.names)}). Leave "
            "--classes out, name them all in it, or say where each value goes with --map."
        )
    return {}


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
