"""Files inside zip and tar archives, read where they lie."""

import bz2
import gzip
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import IO, Any, NamedTuple

from ..errors import BadImageError, UserError
from ..images import MAX_BYTES
from ..location import Location
from ..stores import resolve

_DECOMPRESSORS: dict[str, Any] = {
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.bz2": bz2.open,
    ".tar.xz": lzma.open,
}
MAX_TAR_HEADER = 1 << 20


class File(NamedTuple):
    """A file of its own, or a member of the archive at `url`."""

    url: str
    size: int
    mtime: int
    offset: int = 0  # in a tar, counted after any decompression
    member: str = ""

    def __str__(self) -> str:
        return f"{self.member} in {self.url}" if self.member else self.url

    @property
    def has_byte_range(self) -> bool:
        return not self.member or self.url.lower().endswith(".tar")

    @property
    def is_sequential(self) -> bool:
        """Whether going back to an earlier member means decompressing from the start."""
        return bool(self.member) and _decompressor(self.url) is not None

    def read(self) -> bytes:
        if self.size > MAX_BYTES:
            raise BadImageError(f"it is larger than {MAX_BYTES:,} bytes")
        if not self.member:
            store, path = resolve(self.url)
            return store.read(path)
        if self.has_byte_range:
            return Location(self.url).read_range(self.offset, self.size)
        with _named_errors(self.url):
            archive = _kept_open(self.url, self.mtime, os.getpid())
            if isinstance(archive, zipfile.ZipFile):
                with archive.open(self.member) as member:
                    return member.read(self.size + 1)
            archive.seek(self.offset)
            return archive.read(self.size)


def is_archive(name: str) -> bool:
    return name.lower().endswith((".zip", ".tar", *_DECOMPRESSORS))


def members(archive: File) -> list[File]:
    """The archive's ordinary files. Symbolic links are never followed."""
    with _named_errors(archive.url), _open(archive.url) as opened:
        if isinstance(opened, zipfile.ZipFile):
            infos = (info for info in opened.infolist() if not info.is_dir() and info.external_attr >> 28 != 0o12)
            return [archive._replace(size=i.file_size, offset=i.header_offset, member=i.filename) for i in infos]
        return _tar_members(archive, opened)


def _tar_members(archive: File, stream: IO[bytes]) -> list[File]:
    found: list[File] = []
    by_name: dict[str, File] = {}
    with tarfile.TarFile(fileobj=stream, tarinfo=_BoundedInfo) as tar:
        for info in tar:
            if info.issparse() or info.size > MAX_BYTES:
                raise UserError(f"{info.name} in {archive} is sparse or over {MAX_BYTES:,} bytes. Unpack the archive.")
            if info.isreg():
                by_name[info.name] = archive._replace(size=info.size, offset=info.offset_data, member=info.name)
                found.append(by_name[info.name])
            elif info.islnk() and info.linkname in by_name:
                found.append(by_name[info.linkname]._replace(member=info.name))
        end = tar.offset
    # tarfile takes a cut or a bad header for the end of the archive. A true end is zeros and nothing else.
    stream.seek(end)
    tail = stream.read(1 << 20)
    if len(tail) < tarfile.BLOCKSIZE or any(tail):
        raise tarfile.ReadError(f"it is cut short or corrupt at byte {end}")
    return found


class _BoundedInfo(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: Any, encoding: Any, errors: Any) -> Any:
        info = super().frombuf(buf, encoding, errors)
        if info.size < 0 or (info.type in (b"x", b"X", b"g", b"L", b"K") and info.size > MAX_TAR_HEADER):
            raise tarfile.ReadError(f"a header declares {info.size:,} bytes")  # tarfile would read them all at once
        return info


def _decompressor(url: str) -> Any:
    return next((opener for suffix, opener in _DECOMPRESSORS.items() if url.lower().endswith(suffix)), None)


def _open(url: str) -> Any:
    stream = Location(url).open()
    if url.lower().endswith(".zip"):
        return zipfile.ZipFile(stream)
    return opener(stream) if (opener := _decompressor(url)) else stream


@lru_cache(maxsize=4)
def _kept_open(url: str, mtime: int, pid: int) -> Any:
    return _open(url)


@contextmanager
def _named_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError) as error:
        raise UserError(f"Cannot read the archive {url}: {error}. Fetch it again, or unpack it.") from error
