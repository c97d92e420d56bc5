"""What a model made of images whose truth is known: the yardstick for its labels of a pool."""

import re
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from .documents import Document, read_table, write_table
from .location import Location

FOLDER = "reference"
REFERENCE_FILES = re.compile(rf"{FOLDER}/[0-9a-f]+/\w+\.(json|parquet)")


class ReferenceRecord(Document):
    """Written after the tables, in a folder named after the weights' digest."""

    FILE = "reference.json"
    FORMAT = "labelmill-reference"

    views: dict[str, Any]  # the settings that shaped the predictions
    tables: list[str]  # images, truth and embeddings of the validation set, and labeled_embeddings


@dataclass
class Reference:
    views: dict[str, Any]
    tables: dict[str, pa.Table]

    @staticmethod
    def find(root: Location, digest: str) -> "Reference | None":
        folder = root / f"{FOLDER}/{digest}"
        if record := ReferenceRecord.find(folder):
            return Reference(record.views, {name: read_table(folder / f"{name}.parquet") for name in record.tables})
        return None

    def save(self, root: Location, digest: str) -> None:
        folder = root / f"{FOLDER}/{digest}"
        for name, table in self.tables.items():
            write_table(folder / f"{name}.parquet", table)
        ReferenceRecord(views=self.views, tables=list(self.tables)).save(folder)
