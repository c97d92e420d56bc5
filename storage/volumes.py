"""Medical volumes, NIfTI and HDF5, as slices that keep their exact values and know where they belong."""

import io
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import msgspec
import numpy as np
from isal import igzip, isal_zlib
from xxhash import xxh3_64_hexdigest

from .errors import BadImageError, UserError
from .images import MAX_BYTES

HDF5 = (".h5", ".hdf5")
ENDINGS = (".nii.gz", ".nii", *HDF5)
MAX_VOXELS = 1_000_000_000
WINDOW = (0.5, 99.5)  # the percentiles of a volume that a network sees as black and white
_UNREADABLE: Any = (OSError, EOFError, ValueError, KeyError, isal_zlib.error)
_ONE_SLICE = re.compile(r"(.+)_slice_(\d{1,4})(\.h5|\.hdf5)", re.IGNORECASE)  # as ACDC's training set comes


class Volume(NamedTuple):
    slices: np.ndarray  # (D, H, W)
    header: bytes | None = None  # NIfTI's, with the geometry
    axes: tuple[str, ...] = ()  # where a NIfTI's axes point


class Place(msgspec.Struct):
    """The part `volume` of a slice."""

    number: int
    of: int | None  # unknown where each slice came in a file of its own
    window: tuple[float, float]
    digest: str  # of the whole volume's values
    header: bytes | None


def slice_name(file: str, number: int = 0) -> str:
    found = _ONE_SLICE.fullmatch(file)
    return f"{found[1]}{found[3]}/{int(found[2]) + number:04d}" if found else f"{file}/{number:04d}"


def volume_of(name: str) -> str:
    return posixpath.dirname(name)


def volume_numbers(names: Iterable[str]) -> np.ndarray:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(volume_of(name), len(numbers)) for name in names])


def volume_stem(volume: str) -> str:
    return next((volume[: -len(ending)] for ending in ENDINGS if volume.lower().endswith(ending)), volume)


def read_volume(data: bytes, name: str, key: str) -> Volume:
    """`key` is the array of an HDF5 file. NIfTI is cut along its last axis, and HDF5 along its first."""
    try:
        volume = _read_hdf5(data, name, key) if name.lower().endswith(HDF5) else _read_nifti(data)
    except _UNREADABLE as error:
        raise BadImageError(f"not a whole volume ({error})") from error
    if volume.slices.dtype.kind not in "buif":
        raise BadImageError(f"its values are {volume.slices.dtype}, and not plain numbers")
    return volume


def cut(volume: Volume, file: str) -> list[tuple[bytes, bytes]]:
    """Each slice's parts `image` and `volume`."""
    slices, alone = volume.slices, _ONE_SLICE.fullmatch(file)
    spread = slices.ravel()[:: 1 + 2 * (slices.size // 400_000)].astype(float)
    if not len(finite := spread[np.isfinite(spread)]):
        raise BadImageError("it holds no finite value")
    low, high = np.percentile(finite, WINDOW).tolist()
    if volume.header is None and finite.min() >= 0 and finite.max() <= 1:  # already scaled, and perhaps a lone slice
        low, high = 0, 1
    elif low == high:
        low, high = float(finite.min()), float(finite.max())
    place = Place(0, None if alone else len(slices), (low, high), xxh3_64_hexdigest(slices.data), volume.header)
    parts = []
    for place.number, values in enumerate(slices, int(alone[2]) if alone else 0):
        np.save(sink := io.BytesIO(), values, allow_pickle=False)
        parts.append((sink.getvalue(), msgspec.json.encode(place)))
    return parts


def place_of(parts: Mapping[str, bytes]) -> Place:
    return msgspec.json.decode(parts["volume"], type=Place)


def slice_pixels(parts: Mapping[str, bytes]) -> np.ndarray:
    """float32 (H, W, 1), with the volume's window from 0 to 255. Values outside it are kept, up to its own width."""
    values, (low, high) = np.load(io.BytesIO(parts["image"]), allow_pickle=False), place_of(parts).window
    scaled = np.nan_to_num((values.astype(float) - low) * (255 / (high - low or 1)))
    return scaled.clip(-255, 510).astype(np.float32)[..., None]


def encode_nifti(masks: Sequence[np.ndarray], header: bytes | None) -> bytes:
    """The slices' masks as one gzipped volume, with the geometry of the source's header."""
    nibabel, values = _library("nibabel"), np.stack(masks).T
    if header is None:
        image = nibabel.Nifti1Image(values, np.eye(4))
    else:
        own = (kind := _nifti_kind(header)).header_class(header)
        own["cal_min"] = own["cal_max"] = 0
        image = kind(values.reshape(own.get_data_shape()), None, own, dtype=np.uint8)
    return igzip.compress(image.to_bytes(), 1, mtime=0)


def _read_nifti(data: bytes) -> Volume:
    nibabel = _library("nibabel")
    if (
        data.startswith(b"\x1f\x8b")
        and len(data := igzip.IGzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES)) == MAX_BYTES
    ):
        raise BadImageError(f"it unpacks to more than {MAX_BYTES:,} bytes")
    try:
        image = _nifti_kind(data).from_bytes(data)
    except (nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError) as error:
        raise ValueError(error) from error
    _check_shape(image.shape[:3] if set(image.shape[3:]) <= {1} else image.shape)
    values = np.asarray(image.dataobj).reshape(*image.shape[:2], -1)
    return Volume(np.ascontiguousarray(values.T), image.header.binaryblock, nibabel.aff2axcodes(image.affine))


def _nifti_kind(start: bytes) -> Any:
    nibabel = _library("nibabel")
    return nibabel.Nifti2Image if nibabel.Nifti2Header.may_contain_header(start) else nibabel.Nifti1Image


def _read_hdf5(data: bytes, name: str, key: str) -> Volume:
    h5py = _library("h5py")
    with h5py.File(io.BytesIO(data)) as file:
        array: Any = file[key] if isinstance(file.get(key, getlink=True), h5py.HardLink) else None
        if type(array) is not h5py.Dataset or array.is_virtual or array.external:  # those would read other files
            raise UserError(
                f"{name} holds no array '{key}'. It needs 'image', and 'label' unless you pass --unlabeled."
            )
        _check_shape(array.shape)
        return Volume(array[()].reshape(-1, *array.shape[-2:]))


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3) or not 0 < np.prod(shape, dtype=float) <= MAX_VOXELS:
        raise BadImageError(f"its shape is {shape}; a volume has one channel, and up to {MAX_VOXELS:,} voxels")


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"Volumes need {name}. Install the extra `medical`: pip install '.[medical]'.") from error
