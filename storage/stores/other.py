"""Google Cloud Storage through Arrow, and every other kind of URL through fsspec."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import pyarrow.fs as pafs

from .store import Listed, TransientError, patiently

T = TypeVar("T")


class OtherStore:
    def __init__(self, url: str) -> None:
        self._url = url
        try:
            if url.startswith("gs://"):
                self._fs, root = pafs.FileSystem.from_uri(url)
            else:
                fs, root = fsspec.url_to_fs(url)
                self._fs = pafs.PyFileSystem(pafs.FSSpecHandler(fs))
        except (ImportError, ValueError) as error:
            raise OSError(f"Cannot open {url}: {error}") from error
        self._root = root.rstrip("/")

    def stat(self, path: str) -> Listed:
        info = self._ask(lambda: self._fs.get_file_info(self._full(path)))
        if not info.is_file:
            raise FileNotFoundError(f"{self._url}/{path} is not a file")
        return Listed(info.base_name, info.size, info.mtime_ns or 0)

    def walk(self, folder: str) -> Iterator[Listed]:
        start = len(self._full(folder)) + 1
        return (Listed(i.path[start:], i.size, i.mtime_ns or 0) for i in self._list(folder, True) if i.is_file)

    def folders(self, folder: str) -> list[str]:
        return [info.base_name for info in self._list(folder, False) if not info.is_file]

    def read(self, path: str) -> bytes:
        return self._with_file(path, lambda file: file.read())

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        return self._with_file(path, lambda file: file.read_at(size, offset) if offset < file.size() else b"")

    def put(self, path: str, file: Path) -> None:
        def upload() -> None:
            with file.open("rb") as source, self._sink(path) as sink:
                shutil.copyfileobj(source, sink, 8 << 20)

        try:
            self._ask(upload)
        except BaseException:
            with suppress(OSError):  # these clients publish whatever was written when a stream closes, even on an error
                if self.stat(path).size != file.stat().st_size:
                    self.delete(path)
            raise

    def create(self, path: str, data: bytes) -> bool:
        """Not atomic. Of two jobs that claim an output at the same instant, one finds out at its next heartbeat."""
        with suppress(FileNotFoundError):
            self.stat(path)
            return False
        with self._sink(path) as sink:
            sink.write(data)
        return True

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._ask(lambda: self._fs.delete_file(self._full(path)))

    def _sink(self, path: str) -> Any:
        if not self._url.startswith("gs://"):  # some of fsspec's stores have real folders
            self._fs.create_dir(self._full(path).rpartition("/")[0])
        return self._fs.open_output_stream(self._full(path), compression=None)

    def _with_file(self, path: str, read: Callable[[Any], bytes]) -> bytes:
        def once() -> bytes:
            with self._fs.open_input_file(self._full(path)) as file:
                return read(file)

        return self._ask(once)

    def _list(self, folder: str, recursive: bool) -> list[Any]:
        selector = pafs.FileSelector(self._full(folder), allow_not_found=True, recursive=recursive)
        with suppress(NotADirectoryError):
            return self._ask(lambda: self._fs.get_file_info(selector))
        return []

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    def _ask(self, request: Callable[[], T]) -> T:
        def once() -> T:
            try:
                return request()
            except (ConnectionError, TimeoutError) as error:  # the clients retry what else is worth retrying
                raise TransientError(f"{self._url} has not answered") from error

        return patiently(self._url, once)
