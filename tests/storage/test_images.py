import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from builders import encoded, scene
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from labelmill import jobs
from labelmill.storage.errors import BadImageError
from labelmill.storage.images import decode_image, decode_pixels, encode_png, read_header
from PIL import Image, ImageOps


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("turn", range(1, 9))
def test_exif_orientation(form, turn, tmp_path):
    exif = Image.Exif()
    exif[274] = turn
    Image.fromarray(scene(0)[0]).save(tmp_path / "image", form, exif=exif)
    data, expected = (tmp_path / "image").read_bytes(), ImageOps.exif_transpose(Image.open(tmp_path / "image"))
    assert read_header(data)[1:3] == expected.size == ((45, 60) if turn > 4 else (60, 45))
    assert np.array_equal(decode_image(data), expected)
    assert np.array_equal(decode_pixels(data), expected)


def test_sixteen_bits_are_scaled_and_alpha_is_dropped():
    assert np.asarray(decode_image(encoded(np.uint16([[0, 25700, 65535]]))))[0, :, 1].tolist() == [0, 100, 255]
    rgba = np.uint8([[[10, 20, 30, 255], [10, 20, 30, 0]]])
    assert np.asarray(decode_image(encoded(rgba))).tolist() == [[[10, 20, 30], [10, 20, 30]]]


def test_too_many_pixels_are_refused_from_the_header():
    png = bytearray(encoded(scene(0)[1]))
    png[16:24] = struct.pack(">II", 25_000, 25_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    jpeg = bytearray(encoded(scene(0)[0], "JPEG"))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = struct.pack(">HH", 60_000, 60_000)
    for data in (png, jpeg):
        for read in (read_header, decode_image):
            with pytest.raises(BadImageError, match="400,000,000 pixels"):
                read(bytes(data))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_any_damage_is_a_bad_image_or_an_image(form):
    data, rng, refused = encoded(scene(0)[0], form), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = bytearray(data[: rng.integers(len(data) // 2, 2 * len(data))])
        damaged[rng.integers(200)] = rng.integers(256)
        try:
            assert read_header(bytes(damaged))[1:3] == decode_pixels(bytes(damaged)).shape[1::-1]
        except BadImageError:
            refused += 1
    assert refused


def test_odd_images_match_an_independent_decoder(real_data, tmp_path):
    files = [path for path in sorted((real_data / "odd-images").iterdir()) if path.suffix != ".txt"]
    result = jobs.pack(real_data / "odd-images", tmp_path / "set")
    assert (result["images"], result["skipped"], len(files)) == (37, 0, 37)
    for path in files:
        ours = np.asarray(decode_image(path.read_bytes()))
        theirs = cv2.imread(path, cv2.IMREAD_COLOR_RGB).astype(float)
        if (raw := cv2.imread(path, cv2.IMREAD_UNCHANGED)).dtype == np.uint16 and raw.ndim == 2:
            bits = next(bits for bits in (8, 10, 12, 14, 16) if raw.max() < 1 << bits)
            theirs = np.dstack([raw >> (bits - 8)] * 3).astype(float)
        if path.name == "hopper_orientation_6.webp":  # OpenCV leaves it as stored, on its side
            theirs = np.rot90(theirs, -1)
        assert read_header(path.read_bytes())[1:3] == ours.shape[1::-1] == theirs.shape[1::-1], path.name
        assert np.array_equal(decode_pixels(path.read_bytes()), ours), path.name
        assert np.abs(ours - theirs).mean() < 1.5, path.name


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=40)))
def test_pillow_and_opencv_read_our_pngs(plane):
    palette = bytes(range(256)) * 3
    assert np.array_equal(cv2.imdecode(np.frombuffer(encode_png(plane.T), np.uint8), cv2.IMREAD_UNCHANGED), plane.T)
    read = Image.open(io.BytesIO(encode_png(plane, palette)))
    assert np.array_equal(read, plane)
    assert bytes(read.getpalette()) == palette
