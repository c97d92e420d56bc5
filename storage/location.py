"""A local path or an object store's URL, with the few operations that every command needs."""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from .errors import UserError

COPY_BUFFER = 8 << 20


class Listed(NamedTuple):
    name: str  # relative to the listed folder, with forward slashes
    size: int
    mtime: int  # nanoseconds; 0 where the store has none


@dataclass(frozen=True, slots=True)
class Location:
    """An absolute path or a URL. It holds no connection, so it can be sent to any worker."""

    url: str

    @staticmethod
    def of(where: "Where") -> "Location":
        if isinstance(where, Location):
            return where
        text = os.fspath(where).removeprefix("file://")
        if not text or text.startswith("pipe:"):
            raise UserError(f"'{text}' is not a location. Give a path or a URL; commands are never run.")
        if "://" not in text:
            return Location(os.path.abspath(os.path.expanduser(text)))
        if ":" in text.split("/")[2].rpartition("@")[0]:
            raise UserError("A URL holds a password, which outputs would record. Use the store's own credentials.")
        return Location(text.rstrip("/"))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return self.url.startswith("/")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.url.rpartition("/")[0] or "/")

    def is_file(self) -> bool:
        return self._info().type == pafs.FileType.File

    def stat(self) -> Listed:
        info = self._info()
        if info.type != pafs.FileType.File:
            raise UserError(f"{self} is not a file. Check the path.")
        return Listed(self.name, info.size, info.mtime_ns or 0)

    def files(self) -> list[Listed]:
        """The files below this folder or prefix, by name. A missing folder has none."""
        if self.is_local:
            return sorted(_walk(self.url, "", ())) if os.path.isdir(self.url) else []
        fs, path = self._resolve()
        start = len(path.rstrip("/")) + 1
        infos = fs.get_file_info(pafs.FileSelector(path, allow_not_found=True, recursive=True))
        return sorted(Listed(i.path[start:], i.size, i.mtime_ns or 0) for i in infos if i.is_file)

    def folders(self) -> list["Location"]:
        """The folders directly inside this one."""
        fs, path = self._resolve()
        infos = fs.get_file_info(pafs.FileSelector(path, allow_not_found=True))
        return [self / info.base_name for info in infos if info.type == pafs.FileType.Directory]

    def open(self) -> pa.NativeFile:
        """A seekable file whose `read_at` is safe to call from many threads."""
        fs, path = self._resolve()
        return fs.open_input_file(path)

    def read(self) -> bytes:
        if self.is_local:  # several times faster than Arrow on small files
            with open(self.url, "rb", buffering=0) as file:
                return file.readall()
        with self.open() as file:
            return file.read()

    def read_range(self, offset: int, size: int) -> bytes:
        """`size` bytes from `offset`, or fewer where the file ends early."""
        if self.is_local:
            with open(self.url, "rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        file = _kept_open(self, os.getpid())
        return file.read_at(size, offset) if offset < file.size() else b""

    def write(self, data: bytes) -> None:
        with self.writing() as path:
            path.write_bytes(data)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A local file to fill. It takes this location's place only if the block ends without an error."""
        folder = Path(self.parent.url if self.is_local else tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{uuid.uuid4().hex}.partial"
        try:
            yield partial
            if self.is_local:
                partial.replace(self.url)
            else:
                self._upload(partial)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """This file as a local path, for libraries that map it into memory."""
        if self.is_local:
            yield Path(self.url)
            return
        with tempfile.NamedTemporaryFile() as copy, self.open() as source:
            shutil.copyfileobj(source, copy, COPY_BUFFER)
            copy.flush()
            yield Path(copy.name)

    def delete(self) -> None:
        fs, path = self._resolve()
        with suppress(FileNotFoundError):
            fs.delete_file(path)

    def delete_folder(self) -> None:
        fs, path = self._resolve()
        with suppress(FileNotFoundError):
            fs.delete_dir(path)

    def _upload(self, file: Path) -> None:
        fs, path = self._resolve()
        try:
            with file.open("rb") as source, fs.open_output_stream(path, compression=None) as sink:
                shutil.copyfileobj(source, sink, COPY_BUFFER)
        except BaseException:
            # Arrow publishes whatever was written when a stream closes, even on an error.
            with suppress(OSError, UserError):
                if self.stat().size != file.stat().st_size:
                    self.delete()
            raise

    def _info(self) -> pafs.FileInfo:
        fs, path = self._resolve()
        return fs.get_file_info(path)

    def _resolve(self) -> tuple[pafs.FileSystem, str]:
        if self.is_local:
            return pafs.LocalFileSystem(), self.url
        scheme, _, rest = self.url.partition("://")
        host, slash, path = rest.partition("/")
        fs, root = _connect(scheme, host, os.getpid())
        return fs, root.rstrip("/") + slash + path


Where = str | os.PathLike[str] | Location


def is_partial(name: str) -> bool:
    """Whether a file is one that `writing` left behind when its process was killed."""
    return re.fullmatch(r"(.*/)?\.[0-9a-f]{32}\.partial", name) is not None


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[Listed]:
    """Follows symbolic links, except those that lead back up."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                if entry.name != "lost+found":
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
            elif entry.is_file():
                try:
                    stat = entry.stat()
                except FileNotFoundError:  # a running job has just renamed it
                    continue
                yield Listed(prefix + entry.name, stat.st_size, stat.st_mtime_ns)


@lru_cache(maxsize=64)
def _connect(scheme: str, host: str, pid: int) -> tuple[pafs.FileSystem, str]:
    """One client for each store and process: clients do not survive a fork."""
    url = f"{scheme}://{host}"
    try:
        if scheme in ("s3", "gs"):
            return pafs.FileSystem.from_uri(url)
        import fsspec

        fs, root = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {url}: {error}") from error
    return pafs.PyFileSystem(pafs.FSSpecHandler(fs)), root


@lru_cache(maxsize=4096)
def _kept_open(location: Location, pid: int) -> pa.NativeFile:
    """Opening an object costs a HEAD request, so shards stay open between ranged reads."""
    return location.open()
