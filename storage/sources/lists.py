"""The text files that users write: split lists and class lists."""

import re
from collections import Counter
from typing import NamedTuple

from ..errors import UserError, listed
from ..images import SUFFIXES
from ..location import Location
from ..masks import IGNORE, MAX_CLASSES, REFUSE
from ..volumes import ENDINGS
from .archives import File
from .tree import safe_name

MAX_LIST_BYTES = 1_000_000_000
MAX_LINE = 8192

_GAP = r"[\s,;|]"
# Names may hold spaces and commas, so the first path ends at its suffix and not at a separator.
_ENDING = "|".join([*(rf"\.{suffix}" for suffix in SUFFIXES), *map(re.escape, ENDINGS)])
_TWO_PATHS = re.compile(rf"""(.+?(?:{_ENDING}))["']?{_GAP}+["']?(.+)""", re.IGNORECASE)
_TITLES = {"class", "classes", "name", "names", "image", "images", "file", "filename", "path"}
_MORE_TITLES = {"id", "index", "value", "label", "labels", "mask", "masks", "color", "colour", "hex", "rgb"}
_COLOUR_TITLES = {"r", "g", "b", "red", "green", "blue"}
_RGB = rf"\(?(\d{{1,3}}){_GAP}+(\d{{1,3}}){_GAP}+(\d{{1,3}})\)?"
_COLOUR = rf"""["']?(?:#([0-9a-fA-F]{{6}})|{_RGB})["']?"""
_COLOUR_LAST = re.compile(rf"[\s,;|:]{_COLOUR}:*$")
_COLOUR_FIRST = re.compile(rf"^{_COLOUR}{_GAP}")
_NUMBERED = [
    re.compile(r"(?P<number>\d{1,9})[\s,;|:=.]+(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*\S) *[\t,;|:=]\s*(?P<number>\d{1,9})"),
    re.compile(r"(?P<name>.*\S) +(?P<number>\d{1,9})"),
]
_FIELD_QUOTE = re.compile(r'"(?= *[,;|\t:=])|(?<=[,;|\t:=]) *"')
_VOID = ("void", "ignore", "ignored", "unlabeled", "unlabelled", "__ignore__", "border")
_TRIM = " \t\u00a0,;|\"'"


class ListLine(NamedTuple):
    origin: str  # the file and line, for messages
    image: str
    mask: str | None


class ClassList(NamedTuple):
    names: list[str]
    values: dict[int, int]  # stored value: class id, where the lines are numbered
    colours: dict[int, int]  # 0xRRGGBB: class id


def named_classes(names: set[str]) -> ClassList:
    """The classes that labels name, in order of name. One class may be spelt in several letter cases."""
    spellings = {name.casefold(): name for name in sorted(names, reverse=True)}
    return ClassList([spellings[name] for name in sorted(spellings)], {}, {})


def read_text(file: Location | File) -> str:
    if (file.stat() if isinstance(file, Location) else file).size > MAX_LIST_BYTES:
        raise UserError(f"{file} is larger than {MAX_LIST_BYTES:,} bytes. Check that it is the right file.")
    try:
        return file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def parse_split(text: str, file: object) -> list[ListLine]:
    """Each line is an image's path, or an image's and its mask's."""
    lines = []
    for origin, line in _lines(text, file):
        both = _TWO_PATHS.fullmatch(line)
        image, mask = both.groups() if both else (line, None)
        lines.append(ListLine(origin, safe_name(image, origin), mask and safe_name(mask, origin)))
    return lines


def parse_classes(text: str, file: object, for_masks: bool = True) -> ClassList:
    """Each line is a class's name, perhaps with its stored value and perhaps with its colour. All lines are alike."""
    lines = [(origin, line) for origin, line in _lines(text, file) if not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    names, colours = [], []
    for origin, line in lines:
        line = _FIELD_QUOTE.sub("", line).replace('""', '"').removeprefix("- ").strip(_TRIM)
        found = _COLOUR_LAST.search(line) or _COLOUR_FIRST.search(line)
        names.append((line[: found.start()] + line[found.end() :]).strip(_TRIM) if found else line)
        colours.append(_colour(found, origin) if found else None)
    numbers = _numbers(names)
    for (origin, line), name, colour in zip(lines, names, colours, strict=True):
        if (colour is None) != (colours[-1] is None) or re.search(
            r"^[{\[]$|^[{\[]\s*\w+[:,]|[,;\t]\s*[-\d.]*([,;\t]|$)", name
        ):
            raise UserError(
                f"{origin}: cannot read '{line}'. Write every line in the same one of the forms 'road', '7 road' "
                "and 'road #804080', with no other columns or titles."
            )
    ignored = [n for n, number in enumerate(numbers) if number == IGNORE and names[n].lower() in _VOID]
    kept = [n for n in range(len(names)) if n not in ignored]
    ids = dict.fromkeys(ignored, IGNORE) | {line: number for number, line in enumerate(kept)}
    if for_masks and not 2 <= len(kept) <= MAX_CLASSES:
        raise UserError(
            f"{file} names {len(kept)} classes. Write 2 to {MAX_CLASSES}, one on each line, background included."
        )
    for kind, items in (
        ("name", names),
        ("number", numbers),
        ("colour", [f"#{c:06x}" for c in colours if c is not None]),
    ):
        if twice := [item for item, count in Counter(items).items() if count > 1]:
            raise UserError(
                f"{file} has the {kind} {listed(twice)} twice. To merge values into one class, use --map FROM=TO."
            )
    # With numbers, a value without a line is not a class.
    values = dict.fromkeys(range(len(kept)), REFUSE) | {number: ids[n] for n, number in enumerate(numbers)}
    return ClassList(
        [names[n] for n in kept], values if numbers else {}, {c: ids[n] for n, c in enumerate(colours) if c is not None}
    )


def _numbers(names: list[str]) -> list[int]:
    """Take each line's number off its name, if all have one. One after a mere space may be part of the name."""
    for pattern in _NUMBERED:
        found = [match for name in names if (match := pattern.fullmatch(name))]
        numbers, bare = [int(match["number"]) for match in found], [match["name"].strip(_TRIM) for match in found]
        is_sure = pattern is not _NUMBERED[-1] or (0 in numbers and len(set(bare)) == len(bare))
        if len(found) == len(names) and is_sure:
            names[:] = bare
            return numbers
    return []


def _lines(text: str, file: object) -> list[tuple[str, str]]:
    """The lines that hold data, trimmed: no blank lines, comments or column titles."""
    lines = []
    for number, raw in enumerate(text.splitlines(), 1):
        origin, line = f"{file}, line {number}", raw.strip(_TRIM)
        if len(line) > MAX_LINE:
            raise UserError(f"{origin} is longer than {MAX_LINE} characters. Write one entry on each line.")
        if line not in ("", "#", "sep=") and not line.startswith(("# ", "```")) and (lines or not _is_title(line)):
            lines.append((origin, line))
    if not lines:
        raise UserError(f"{file} is empty. Write one entry on each line.")
    return lines


def _is_title(line: str) -> bool:
    words = set(re.split(r"""[\s,;|:_"']+""", line.lower())) - {""}
    return words <= _TITLES | _MORE_TITLES | _COLOUR_TITLES and bool(
        words & _TITLES or len(words - _COLOUR_TITLES) > 1 or words >= {"label", "r"}
    )


def _colour(found: re.Match[str], origin: str) -> int:
    if found[1]:
        return int(found[1], 16)
    red, green, blue = (int(part) for part in found.groups()[1:])
    if max(red, green, blue) > 255:
        raise UserError(f"{origin}: a colour's three numbers go from 0 to 255.")
    return red << 16 | green << 8 | blue
