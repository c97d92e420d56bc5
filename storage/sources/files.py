"""A source's listing. It lies in a temporary database, so that memory does not grow with the number of files."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .archives import File


class Files(Mapping[str, File]):
    """Files by name, in order of name."""

    def __init__(self, files: Iterable[tuple[str, File]] = ()) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE files (name PRIMARY KEY, url, size, mtime, offset, member) WITHOUT ROWID")
        self.add(files)

    def add(self, files: Iterable[tuple[str, File]]) -> None:
        rows = ((name, *file) for name, file in files)
        self._database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)", rows)

    def __getitem__(self, name: str) -> File:
        for row in self._database.execute("SELECT * FROM files WHERE name = ?", (name,)):
            return File(*row[1:])
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (name for (name,) in self._database.execute("SELECT name FROM files ORDER BY name"))

    def __len__(self) -> int:
        return self._database.execute("SELECT COUNT(*) FROM files").fetchone()[0]

    def __bool__(self) -> bool:
        return next(iter(self), None) is not None

    def items(self) -> Any:
        return ((row[0], File(*row[1:])) for row in self._database.execute("SELECT * FROM files ORDER BY name"))

    def values(self) -> Any:
        return (file for _, file in self.items())

    def in_tar_order(self) -> Iterator[tuple[str, File]]:
        return (
            (row[0], File(*row[1:])) for row in self._database.execute("SELECT * FROM files ORDER BY url, offset, name")
        )

    def containing(self, *texts: str) -> Iterator[str]:
        """The names that hold any of these texts, in any letter case. Far faster than a loop over all names."""
        condition = " OR ".join(["name LIKE ? ESCAPE '!'"] * len(texts))
        patterns = [f"%{text.replace('_', '!_')}%" for text in texts]
        return (
            name
            for (name,) in self._database.execute(f"SELECT name FROM files WHERE {condition} ORDER BY name", patterns)
        )
