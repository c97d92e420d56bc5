"""The files of a source, by relative name."""

import posixpath
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from ..errors import BadImageError, UserError
from ..images import MAX_BYTES, SUFFIXES
from ..location import Location

_SYSTEM_FOLDERS = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "lost+found"}


class File(NamedTuple):
    url: str
    size: int
    mtime: int

    def __str__(self) -> str:
        return self.url

    def read(self) -> bytes:
        if self.size > MAX_BYTES:
            raise BadImageError(f"it is larger than {MAX_BYTES:,} bytes")
        return Location(self.url).read()


class Tree:
    """A folder, a prefix or a single image. Hidden and system files are left out."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @cached_property
    def files(self) -> dict[str, File]:
        if self.location.is_file():
            name, size, mtime = self.location.stat()
            return {name: File(self.location.url, size, mtime)}
        listing = self.location.files()
        if not listing:
            raise UserError(f"{self.location} does not exist or is empty. Check the path.")
        prefix = (self.location / "").url
        return {name: File(prefix + name, size, mtime) for name, size, mtime in listing if not is_hidden(name)}

    def images(self, folder: str = "") -> dict[str, File]:
        """The image files below `folder`, by their names relative to it."""
        prefix = folder + "/" if folder else ""
        return {n[len(prefix) :]: file for n, file in self.files.items() if n.startswith(prefix) and is_image(n)}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name or not _SYSTEM_FOLDERS.isdisjoint(name.split("/"))


def is_image(name: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    return bool(stem) and suffix.lower() in SUFFIXES


def stem_of(name: str) -> str:
    """The relative name without its image suffix."""
    return name.rpartition(".")[0] if is_image(name) else name


def by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    stems: dict[str, list[str]] = {}
    for name in names:
        stems.setdefault(stem_of(name).casefold(), []).append(name)
    return stems


def safe_name(name: str, origin: str) -> str:
    """A relative name with forward slashes that cannot leave its folder."""
    clean = posixpath.normpath(name.replace("\\", "/"))
    if clean.startswith(("/", "../")) or clean in (".", "..") or clean[1:3] == ":/" or "://" in name or "\0" in name:
        raise UserError(f"{origin}: '{name}' points outside the folder. Use a path relative to it, without '..'.")
    return clean
