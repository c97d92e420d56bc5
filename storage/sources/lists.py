"""The text files that users write: split lists and class lists."""

import re
from collections import Counter
from typing import NamedTuple

from ..errors import UserError, listed
from ..images import SUFFIXES
from ..location import Location
from ..masks import MAX_CLASSES, REFUSE
from .archives import File
from .tree import safe_name

MAX_LIST_BYTES = 1_000_000_000
MAX_LINE = 8192

_GAP = r"[\s,;|]"
# Names may hold spaces and commas, so the first path ends at its suffix and not at a separator.
_TWO_PATHS = re.compile(rf"""(.+?\.(?:{"|".join(SUFFIXES)}))["']?{_GAP}+["']?(.+)""", re.IGNORECASE)
_HEADER = re.compile(
    rf"""(["']?(id|index|class|classes|label|name|image|mask|colou?r|[rgb])(_?\w+)??["']?({_GAP}+|$)){{2,}}"""
)
_RGB = rf"\(?(\d{{1,3}}){_GAP}+(\d{{1,3}}){_GAP}+(\d{{1,3}})\)?"
_COLOUR = rf"""["']?(?:#([0-9a-fA-F]{{6}})|{_RGB})["']?"""
_COLOUR_LAST = re.compile(rf"[\s,;|:]{_COLOUR}:*$")
_COLOUR_FIRST = re.compile(rf"^{_COLOUR}{_GAP}")
_NUMBERED = re.compile(r"""["']?(\d+)["']?[\s,;|:=.]+(\S.*)""")
_TRIM = " \t\u00a0,;|\"'"


class ListLine(NamedTuple):
    origin: str  # the file and line, for messages
    image: str
    mask: str | None


class ClassList(NamedTuple):
    names: list[str]
    values: dict[int, int]  # stored value: class id, where the lines are numbered
    colours: dict[int, int]  # 0xRRGGBB: class id


def numbered_classes(count: int) -> list[str]:
    """The names of classes that the user did not name."""
    return [f"class_{number}" for number in range(count)]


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


def parse_classes(text: str, file: object) -> ClassList:
    """Each line is a class's name, perhaps after its stored value and perhaps with its colour."""
    names, colours = [], {}
    for origin, line in _lines(text, file):
        if found := _COLOUR_LAST.search(line) or _COLOUR_FIRST.search(line):
            colour = _colour(found, origin)
            if colours.setdefault(colour, len(names)) != len(names):
                raise UserError(f"{origin}: two classes have the colour #{colour:06x}. Give each its own.")
            line = (line[: found.start()] + line[found.end() :]).strip(_TRIM)
        names.append(line)
    values = {}
    numbered = [found for name in names if (found := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(names):
        values = {int(found[1]): number for number, found in enumerate(numbered)}
        names = [found[2].strip(_TRIM) for found in numbered]
        if len(values) < len(names):
            raise UserError(f"{file} gives two classes the same number. Give each its own.")
        values = dict.fromkeys(range(len(names)), REFUSE) | values  # a value without a line is not a class
    if not 2 <= len(names) <= MAX_CLASSES:
        raise UserError(
            f"{file} names {len(names)} classes. Write 2 to {MAX_CLASSES}, one on each line, background included."
        )
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{file} names {listed(twice)} twice. To merge values into one class, use --map FROM=TO.")
    return ClassList(names, values, colours)


def _lines(text: str, file: object) -> list[tuple[str, str]]:
    """The lines that hold data, trimmed: no blank lines, comments or column titles."""
    lines = []
    for number, raw in enumerate(text.splitlines(), 1):
        origin, line = f"{file}, line {number}", raw.strip(_TRIM)
        if len(line) > MAX_LINE:
            raise UserError(f"{origin} is longer than {MAX_LINE} characters. Write one entry on each line.")
        is_title = not lines and len(line) < 80 and _HEADER.fullmatch(line.lower())
        if line and not line.startswith("# ") and line != "#" and not is_title:
            lines.append((origin, line))
    if not lines:
        raise UserError(f"{file} is empty. Write one entry on each line.")
    return lines


def _colour(found: re.Match[str], origin: str) -> int:
    if found[1]:
        return int(found[1], 16)
    red, green, blue = (int(part) for part in found.groups()[1:])
    if max(red, green, blue) > 255:
        raise UserError(f"{origin}: a colour's three numbers go from 0 to 255.")
    return red << 16 | green << 8 | blue
