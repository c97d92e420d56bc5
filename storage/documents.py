"""Versioned JSON documents and Parquet tables: the two forms in which Labelmill describes what it stored."""

import json
from typing import Any, ClassVar, Self

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from .claims import FOLDER as CLAIMS
from .errors import DamagedError, UserError
from .location import Location, is_partial

TABLE_VERSION = 1


class Document(BaseModel):
    """A JSON file with a fixed name in its folder. It is stored with its format's name and version."""

    FILE: ClassVar[str]
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    @classmethod
    def find(cls, folder: Location) -> Self | None:
        """The folder's document, or None where it has none of this format."""
        file = folder / cls.FILE
        if not file.is_file():
            return None
        try:
            fields = json.loads(file.read())
            if not isinstance(fields, dict) or fields.get("format") != cls.FORMAT:
                return None
            _check_version(file, fields["version"], cls.VERSION)
            return cls.model_validate(fields)
        except (ValueError, KeyError, RecursionError) as error:
            raise DamagedError(f"{file} is damaged ({str(error).splitlines()[0]}). Restore it from a copy.") from error

    def save(self, folder: Location) -> None:
        fields = {"format": self.FORMAT, "version": self.VERSION} | self.model_dump(mode="json")
        (folder / self.FILE).write(json.dumps(fields, indent=1).encode())


def write_table(file: Location, table: pa.Table, notes: dict[str, Any] | None = None) -> None:
    """Store a table, with its format version and `notes` in the Parquet footer."""
    footer = {"labelmill": json.dumps({"version": TABLE_VERSION} | (notes or {}))}
    with file.writing() as path:
        pq.write_table(table.replace_schema_metadata(footer), path, compression="zstd", write_page_checksum=True)


def read_table(file: Location, columns: list[str] | None = None) -> pa.Table:
    try:
        data = pa.BufferReader(file.read())
    except FileNotFoundError as error:
        raise DamagedError(f"{file} is missing. Restore it from a copy.") from error
    try:
        table = pq.ParquetFile(data, page_checksum_verification=True).read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise DamagedError(f"{file} is damaged ({error}). Restore it from a copy.") from error
    _check_version(file, notes_of(table)["version"], TABLE_VERSION)
    return table


def notes_of(table: pa.Table) -> dict[str, Any]:
    return json.loads(table.schema.metadata[b"labelmill"])


def read_notes(file: Location) -> dict[str, Any]:
    return notes_of(read_table(file, []))


def require_empty(folder: Location, kind: str) -> None:
    """Refuse to start an output among files that we did not write."""
    for file in folder.walk():
        if not is_partial(file.name) and file.name != ".DS_Store" and not file.name.startswith(f"{CLAIMS}/"):
            raise UserError(f"{folder} already holds other files ({file.name}). Name a new folder for the {kind}.")


def require_same(folder: Location, saved: dict[str, Any], asked: dict[str, Any]) -> None:
    """Refuse to continue an output under settings that would change its result."""
    changes = [f"{key} was {saved.get(key)} and is now {now}" for key, now in asked.items() if saved.get(key) != now]
    if changes:
        raise UserError(
            f"{folder} was started differently: {'; '.join(changes)}. "
            "Repeat the earlier settings to continue it, or name a new output."
        )


def _check_version(file: Location, found: int, known: int) -> None:
    if found > known:
        raise UserError(f"{file} has format version {found}, and this Labelmill reads up to {known}. Upgrade it.")
