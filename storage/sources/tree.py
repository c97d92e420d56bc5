"""The files of a source, by relative name, whether they lie in a folder or in archives."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

from braceexpand import braceexpand

from ..ahead import map_ahead
from ..errors import UserError
from ..images import SUFFIXES
from ..location import Location
from ..volumes import volume_stem
from .archives import File, is_archive, members
from .files import Files

MAX_ARCHIVES = 100_000
_HIDDEN = re.compile(r"/(\.|(__MACOSX|\$RECYCLE\.BIN|System Volume Information|@eaDir|lost\+found)/)")
IMAGE_ENDINGS = tuple(f".{suffix}" for suffix in SUFFIXES)


class Tree:
    """A folder, a prefix, one file, or archives. Hidden and system files are left out.

    A folder without loose images stands for the archives at its top, as if they were all unpacked into it.
    """

    def __init__(self, location: Location, endings: tuple[str, ...] = IMAGE_ENDINGS) -> None:
        self.location, self.endings = location, endings
        self.images, self.others = Files(), Files()
        self._add(_list(location))
        archives = [file for name, file in self.others.items() if "/" not in name and is_archive(name)]
        self.unopened, self.archives = (archives, []) if self.images else ([], archives)
        for archive, inside in zip(
            self.archives, map_ahead(members, self.archives, location.threads // 4), strict=True
        ):
            self._mount(archive, inside)

    def find(self, pattern: str, among: Iterable[str] | None = None) -> dict[str, re.Match[str]]:
        """The names, of files that are not images unless given, that end in `pattern`. Group 1 is the folder above."""
        ending = re.compile(rf"(|.*/){pattern}", re.IGNORECASE)
        return {name: found for name in (self.others if among is None else among) if (found := ending.fullmatch(name))}

    def below(self, folders: Iterable[str]) -> dict[str, re.Match[str]]:
        """The images below a folder of one of these names. Group 2 is the rest of the name."""
        return self.find(rf"(?:{'|'.join(folders)})/(.+)", self.images.containing(*(f"{name}/" for name in folders)))

    def unwrapped_images(self) -> Files:
        """The images, without the one folder in which an archive often wraps them."""
        tops = {name.rpartition("/")[0].partition("/")[0] for name in self.images} if self.archives else ()
        if len(tops) != 1 or "" in tops:
            return self.images
        return Files((name.partition("/")[2], file) for name, file in self.images.items())

    def _add(self, files: Iterable[tuple[str, File]]) -> None:
        def images() -> Iterator[tuple[str, File]]:
            for name, file in files:
                if not name.isascii() and re.search("[\ud800-\udfff]", name):
                    raise UserError(f"{self.location} holds a file whose name is not UTF-8: {name!a}. Rename it.")
                if name.lower().endswith(self.endings):
                    yield name, file
                else:
                    self.others.add([(name, file)])

        self.images.add(images())

    def _mount(self, archive: File, inside: list[File]) -> None:
        named: dict[str, File] = {}
        for file in inside:
            name = safe_name(file.member.lstrip("/"), str(archive))
            if not is_hidden(name) and named.setdefault(name, file) != file and name.lower().endswith(self.endings):
                raise UserError(f"{archive} holds {name} twice, so it is unclear which is meant. Unpack it.")
        # Shards that number their samples from zero each get a folder, so that none hides another's images.
        clashes = any(name.isprintable() and name in self.images for name in named)
        prefix = f"{posixpath.basename(archive.url)}/" if clashes else ""
        self._add((prefix + name, file) for name, file in named.items())


def _list(location: Location) -> Iterator[tuple[str, File]]:
    if location.is_file():
        yield location.name, File(location.url, *location.stat()[1:])
        return
    prefix, is_empty = (location / "").url, True
    for name, size, mtime in location.walk():
        is_empty = False
        if not is_hidden(name):
            yield name, File(prefix + name, size, mtime)
    if is_empty:
        yield from _expand(location)


def _expand(location: Location) -> Iterator[tuple[str, File]]:
    if "{" not in location.url:
        mend = "Name the folder, without a wildcard" if "*" in location.name else "Check the path"
        raise UserError(f"{location} does not exist or is empty. {mend}.")
    try:
        urls = list(islice(braceexpand(location.url), MAX_ARCHIVES + 1))
    except (ValueError, RecursionError) as error:
        raise UserError(f"The braces in {location} do not pair up. Write them as in {{000..099}}.tar.") from error
    if len(urls) > MAX_ARCHIVES:
        raise UserError(f"{location} stands for more than {MAX_ARCHIVES:,} files. Narrow the pattern.")
    common = len(posixpath.commonprefix(urls).rpartition("/")[0]) + 1
    for url, stat in zip(urls, map_ahead(lambda url: Location(url).stat(), urls, location.threads), strict=True):
        yield url[common:].replace("/", "_") if is_archive(url) else url[common:], File(url, *stat[1:])


def is_hidden(name: str) -> bool:
    return _HIDDEN.search(f"/{name}") is not None


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def stem_of(name: str) -> str:
    """The relative name without its image suffix."""
    return name.rpartition(".")[0] if is_image(name) else volume_stem(name)


def grouped(names: Iterable[str], key: Callable[[str], str] = stem_of) -> dict[str, list[str]]:
    """Names by their stem or another key, in one letter case."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(key(name).casefold(), []).append(name)
    return groups


def safe_name(name: str, origin: str) -> str:
    """A relative name with forward slashes that cannot leave its folder."""
    clean = posixpath.normpath(name.replace("\\", "/"))
    if clean.startswith(("/", "../")) or clean in (".", "..") or clean[1:3] == ":/" or "://" in name or "\0" in name:
        raise UserError(f"{origin}: '{name}' points outside the folder. Use a path relative to it, without '..'.")
    return clean


class Finder:
    """Finds a path as typed or, if that is unambiguous, in another letter case, without its suffix, or deeper down."""

    def __init__(self, files: Mapping[str, File]) -> None:
        self.files = files
        self._by_base_name: dict[str, list[str]] = {}

    def matches(self, path: str) -> list[str]:
        if path in self.files:
            return [path]
        self._by_base_name = self._by_base_name or grouped(self.files, lambda name: stem_of(posixpath.basename(name)))
        wanted, base = f"/{path.casefold()}", posixpath.basename(path).casefold()
        spellings = {name: f"/{name.casefold()}" for name in self._by_base_name.get(stem_of(base), [])}
        spellings |= {name: f"/{stem_of(name).casefold()}" for name in self._by_base_name.get(base, [])}
        exact = [name for name, spelling in spellings.items() if spelling == wanted]
        return exact or [name for name, spelling in spellings.items() if spelling.endswith(wanted)]

    def one(self, path: str, origin: str, where: object) -> str:
        found = self.matches(path)
        if len(found) > 1:
            raise UserError(f"{origin}: '{path}' could be {found[0]} or {found[1]}. Write its whole relative path.")
        if not found:
            raise UserError(f"{origin}: there is no '{path}' in {where}. Paths are relative to it.")
        return found[0]
