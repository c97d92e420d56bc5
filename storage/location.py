"""A local path or an object store's URL, with the few operations that every command needs."""

import errno
import io
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .ahead import REMOTE_THREADS, map_ahead
from .errors import UserError
from .stores import resolve
from .stores.store import Listed

BLOCK = 8 << 20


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
        if re.match(r"(?i)(s3a?|gs|gcs|az|abfss?|https?):(?!//[^/])", text):  # as a Path or an unset $BUCKET leaves it
            raise UserError("A URL lacks a slash or its bucket. Write it as in s3://bucket/prefix, and not as a Path.")
        if "://" not in text:
            return Location(os.path.abspath(os.path.expanduser(text)))
        # A bucket's name has no colon. After another host one may begin a port, and a password may hold slashes.
        if re.match(r"(?i)(s3a?|gs)://[^/]*:|[^/]*//[^/:[]*:(?!\d+(/|$)).*@", text):
            raise UserError("A URL holds a password, which outputs would record. Use the store's own credentials.")
        if "?" in text:
            raise UserError(
                "A URL has a query, which outputs would record. For another endpoint, use s3://PROFILE@bucket."
            )
        scheme, _, rest = text.partition("://")
        return Location(f"{scheme.lower()}://{rest.rstrip('/')}")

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

    @property
    def threads(self) -> int:
        """How many requests are worth having in flight."""
        return 0 if self.is_local else REMOTE_THREADS

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            store, path = resolve(self.url)
            return store.stat(path) is not None
        return False

    def stat(self) -> Listed:
        store, path = resolve(self.url)
        try:
            return store.stat(path)
        except FileNotFoundError:
            raise UserError(f"{self} is not a file. Check the path.") from None

    def walk(self) -> Iterator[Listed]:
        """The files below this folder or prefix, in no set order. A missing folder has none."""
        store, path = resolve(self.url)
        return store.walk(path)

    def files(self) -> list[Listed]:
        return sorted(self.walk())

    def folders(self) -> list["Location"]:
        """The folders directly inside this one."""
        store, path = resolve(self.url)
        return [self / name for name in sorted(store.folders(path))]

    def read(self) -> bytes:
        store, path = resolve(self.url)
        return store.read(path)

    def read_range(self, offset: int, size: int) -> bytes:
        """`size` bytes from `offset`, or fewer where the file ends early."""
        store, path = resolve(self.url)
        return store.read_range(path, offset, size) if size else b""

    def blocks(self) -> Iterator[bytes]:
        """The whole file in pieces."""
        offsets = range(0, self.stat().size, BLOCK)
        return map_ahead(lambda offset: self.read_range(offset, BLOCK), offsets, self.threads // 4)

    def open(self) -> IO[bytes]:
        """A seekable file, for readers of archives."""
        return open(self.url, "rb") if self.is_local else io.BufferedReader(_RangeReader(self), BLOCK // 2)

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """This file as a local path, for libraries that map it into memory."""
        if self.is_local:
            yield Path(self.url)
            return
        with tempfile.NamedTemporaryFile() as copy:
            copy.writelines(self.blocks())
            copy.flush()
            yield Path(copy.name)

    def write(self, data: bytes) -> None:
        with self.writing() as path:
            path.write_bytes(data)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A local file to fill. It takes this location's place only if the block ends without an error."""
        self.require_lasting()
        folder = Path(self.parent.url if self.is_local else tempfile.gettempdir())
        partial = folder / f".{uuid.uuid4().hex}.partial"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            yield partial
            store, path = resolve(self.url)
            store.put(path, partial)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise OSError(
                f"The disk of {folder} filled while {self} was written. Make room, and run this again."
            ) from error
        finally:
            with suppress(OSError):
                partial.unlink()

    def create(self, data: bytes) -> bool:
        """Write a small file unless it exists. Returns whether it was written."""
        self.require_lasting()
        store, path = resolve(self.url)
        return store.create(path, data)

    def delete(self) -> None:
        store, path = resolve(self.url)
        store.delete(path)

    def clear(self, is_stale: Callable[[str], object]) -> list[str]:
        """Delete the files that a killed write left behind, and those whose names are stale. Returns the names."""
        names = [file.name for file in self.files() if is_partial(file.name) or is_stale(file.name)]
        for name in names:
            (self / name).delete()
        return names

    def remove_if_empty(self) -> None:
        """Object stores have no folders to remove."""
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.url)

    def require_lasting(self) -> None:
        """A relative path in a job that was submitted with --working-dir."""
        if "/runtime_resources/working_dir_files/" in self.url:
            raise UserError(
                f"{self} lies in Ray's copy of --working-dir, which Ray deletes. Use an object store, or an "
                "absolute path on a shared file system."
            )


Where = str | os.PathLike[str] | Location


def is_partial(name: str) -> bool:
    """Whether a file is one that `writing` left behind when its process was killed. A heartbeat's may be in use."""
    return re.fullmatch(r"(?!\.claims/)(.*/)?\.[0-9a-f]{32}\.partial", name) is not None


class _RangeReader(io.RawIOBase):
    def __init__(self, location: Location) -> None:
        self._location, self._size, self._at = location, location.stat().size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._location.read_range(self._at, max(0, min(len(buffer), self._size - self._at)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
