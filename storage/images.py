"""Image bytes to upright 8-bit RGB pixels, and arrays back to PNG."""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import imagecodecs
import numpy as np
from isal import isal_zlib
from PIL import ExifTags, Image, UnidentifiedImageError
from simplejpeg import decode_jpeg, decode_jpeg_header

from .errors import BadImageError

SUFFIXES = ("jpg", "jpeg", "jpe", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "ppm", "pgm", "avif")
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")  # none of these starts another program
MAX_PIXELS = 400_000_000
MAX_BYTES = 2_000_000_000

# Pillow warns from 89 million pixels on, which aerial images pass. `opened` applies MAX_PIXELS instead.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS) if Image.MAX_IMAGE_PIXELS else None

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_MEMBER_SUFFIXES = {"JPEG": "jpg", "MPO": "jpg"}


class Header(NamedTuple):
    suffix: str  # of the real format, whatever the file was called
    width: int  # upright
    height: int
    orientation: int  # EXIF, 1 to 8

    @property
    def turns_unseen(self) -> bool:
        """Whether the image is turned in a way that leaves its width and height as they are."""
        return self.orientation > 1 and (self.orientation <= 4 or self.width == self.height)


@contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """The image, not yet decoded. Any failure to read it inside the block becomes a BadImageError."""
    too_large = f"it has more than {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadImageError(too_large)
        yield image
    except UnidentifiedImageError as error:
        raise BadImageError("not an image in a known format" if data else "the file is empty") from error
    except Image.DecompressionBombError as error:
        raise BadImageError(too_large) from error
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        raise BadImageError(str(error)) from error


def read_header(data: bytes) -> Header:
    """Describe an image. It is decoded only where its last bytes do not show that the file is whole."""
    if size := _plain_jpeg_size(data):
        return Header("jpg", *size, 1)
    with opened(data) as image:
        kind = image.format or ""
        if kind not in _ENDINGS or not data.endswith(_ENDINGS[kind]):
            image.load()
        turn = orientation(image)
        width, height = image.size[::-1] if turn > 4 else image.size
        return Header(_MEMBER_SUFFIXES.get(kind, kind.lower()), width, height, turn)


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """The size of a JPEG that needs nothing of Pillow: whole, not CMYK, and with no EXIF segment before the picture."""
    at = 2
    while at + 4 < len(data) and data[at] == 0xFF and data[at + 1] not in (0xE1, 0xDA):
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    if data[at : at + 2] == b"\xff\xda" and data.endswith(_ENDINGS["JPEG"]):
        with suppress(ValueError, KeyError):
            height, width, colours, _ = decode_jpeg_header(data)
            if colours in ("YCbCr", "Gray") and int(width) * int(height) <= MAX_PIXELS:
                return int(width), int(height)
    return None


def decode_pixels(data: bytes) -> np.ndarray:
    """`decode_image` as a uint8 (H, W, 3) array, through faster decoders where the file is a plain one."""
    (_, height), top_rows = open_pixels(data)
    return top_rows(height)


def open_pixels(data: bytes) -> tuple[tuple[int, int], Callable[[int], np.ndarray]]:
    """The upright width and height, and a function for at least so many first rows. A PNG is decoded no further."""
    if data[12:16] == b"IHDR" and data[24:26] == b"\x08\x02" and data.endswith(_ENDINGS["PNG"]):  # 8-bit RGB
        with opened(data) as image:
            if orientation(image) == 1 and not image.info.get("interlace"):
                return image.size, lambda rows: _png_rows(data, min(rows, image.height))
    pixels = None
    if _plain_jpeg_size(data):
        with suppress(ValueError):
            pixels = decode_jpeg(data)
    whole = np.asarray(decode_image(data)) if pixels is None else pixels
    return (whole.shape[1], whole.shape[0]), lambda rows: whole


def _png_rows(data: bytes, rows: int) -> np.ndarray:
    """The decoder stops where the header says that the image ends."""
    try:
        return imagecodecs.spng_decode(data[:8] + _chunk(data[12:20] + rows.to_bytes(4) + data[24:29]) + data[33:])
    except imagecodecs.SpngError:  # Pillow is more lenient, and says better what is wrong
        return np.asarray(decode_image(data))


def decode_image(data: bytes) -> Image.Image:
    with opened(data) as image:
        return to_rgb(image)


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with any alpha dropped: a fourth channel is as often infrared or a mask as opacity."""
    image.load()
    image = turned(image, orientation(image))
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(np.asarray(image))
    if "transparency" in image.info:  # Pillow warns when it takes such an image straight to RGB
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def orientation(image: Image.Image) -> int:
    """The EXIF turn still to apply. Pillow turns a TIFF by itself while loading it."""
    if "exif" not in image.info:
        return 1
    turn = image.getexif().get(ExifTags.Base.Orientation, 1)
    return turn if turn in _TURNS else 1


def turned(image: Image.Image, turn: int) -> Image.Image:
    return image.transpose(_TURNS[turn]) if turn in _TURNS else image


def decode_plane(data: bytes) -> Image.Image:
    """A stored mask or confidence map: one byte a pixel."""
    with opened(data) as image:
        image.load()
        return image


def encode_png(plane: np.ndarray, palette: bytes | None = None) -> bytes:
    """uint8 (H, W) as a grey or palette PNG. On masks this is 15 times as fast as Pillow, and no larger."""
    height, width = plane.shape
    rows = np.empty((height, 1 + width), np.uint8)
    rows[:, 0], rows[0, 1:] = 2, plane[0]  # filter 2: each row less the one above, which leaves mostly zeros
    np.subtract(plane[1:], plane[:-1], out=rows[1:, 1:])
    chunks = [
        b"IHDR" + struct.pack(">2I5B", width, height, 8, 3 if palette else 0, 0, 0, 0),
        *([b"PLTE" + palette] if palette else []),
        b"IDAT" + isal_zlib.compress(rows.data, 1),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(_chunk, chunks))


def _chunk(content: bytes) -> bytes:
    """A PNG chunk, from its type and data."""
    return (len(content) - 4).to_bytes(4) + content + isal_zlib.crc32(content).to_bytes(4)


def _to_8_bits(grey: np.ndarray) -> Image.Image:
    """Scale from the fewest even bits that hold the values: cameras store 10 or 12 in 16. Pillow would clip at 255."""
    if grey.dtype.kind == "f":
        raise BadImageError("its pixels are floating-point numbers, which have no fixed range; save it in 8 or 16 bits")
    bits = max(8, -(-int(grey.max()).bit_length() // 2) * 2)
    return Image.fromarray((grey.clip(0) >> (bits - 8)).astype(np.uint8))
