"""This machine's file system."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .store import Listed


class LocalStore:
    def stat(self, path: str) -> Listed:
        with suppress(NotADirectoryError):
            if stat.S_ISREG((found := os.stat(path)).st_mode):
                return Listed(os.path.basename(path), found.st_size, found.st_mtime_ns)
        raise FileNotFoundError(f"{path} is not a file")

    def walk(self, folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[Listed]:
        """Follows symbolic links, except those that lead back up. One that leads nowhere is an empty file."""
        if (real := os.path.realpath(folder)) in above:
            return
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_file():
                    with suppress(FileNotFoundError):  # a running job has just renamed it
                        found = entry.stat()
                        yield Listed(prefix + entry.name, found.st_size, found.st_mtime_ns)
                elif entry.is_dir():
                    if entry.name != "lost+found":
                        yield from self.walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
                elif entry.is_symlink() and not os.path.exists(entry.path):
                    yield Listed(prefix + entry.name, 0, 0)

    def folders(self, folder: str) -> list[str]:
        with os.scandir(folder) as entries:
            return [entry.name for entry in entries if entry.is_dir()]

    def read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    def put(self, path: str, file: Path) -> None:
        file.replace(path)

    def create(self, path: str, data: bytes) -> bool:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            with open(path, "xb") as file:
                file.write(data)
        except FileExistsError:
            return False
        return True

    def delete(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)
