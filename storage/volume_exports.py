"""Slices' masks, put together again as NIfTI volumes."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from .dataset import Dataset
from .errors import UserError
from .exports import file_names, store
from .index import Row, read_samples
from .location import Location
from .readings import Thresholds, mask_of
from .volumes import encode_nifti, place_of, volume_of, volume_stem


class VolumeUnit(NamedTuple):
    file: str
    rows: list[int]


def volume_units(dataset: Dataset) -> Iterator[VolumeUnit]:
    rows: dict[str, list[int]] = {}
    for number, name in enumerate(dataset.column("name")):
        rows.setdefault(volume_of(name), []).append(number)
    files = file_names(pa.chunked_array([[f"{volume_stem(name)}.nii" for name in rows]]), ".nii.gz").to_pylist()
    return map(VolumeUnit, files, rows.values())


class VolumeExporter(NamedTuple):
    source: Location
    dest: Location
    least: Thresholds

    def __call__(self, unit: tuple[str, list[Row]]) -> int:
        """Returns how many slices were there already."""
        file, rows = unit
        samples = sorted(read_samples(self.source, rows), key=lambda sample: place_of(sample.parts).number)
        place = place_of(samples[0].parts)
        masks = [mask_of(sample, self.least) for sample in samples]
        if place.of not in (None, len(masks)) or len({mask.shape for mask in masks}) > 1:
            raise UserError(
                f"{self.source} holds {len(masks)} slices of {volume_of(rows[0].name)}, which do not make up the "
                "volume. Label the rest, or use --format png."
            )
        exists = (self.dest / file).is_file()
        return len(masks) * store(self.dest, file, exists, encode_nifti(masks, place.header))
