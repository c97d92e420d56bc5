"""A sample's pixels, as a network sees them and as a person does."""

from collections.abc import Mapping, Sequence
from colorsys import hsv_to_rgb

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .errors import BadImageError
from .images import decode_pixels
from .targets import IGNORE, Box
from .volumes import slice_pixels

Label = np.ndarray | list[Box] | int  # a mask, boxes or a class
# Hues a golden angle apart. On a photograph, the dark reds of the PNG palette all look the same.
TINTS = bytes(
    round(255 * part)
    for n in range(256)
    for part in hsv_to_rgb((0.58 + 0.382 * n) % 1, 0.9 - 0.3 * (n // 5 % 2), 1 - 0.35 * (n // 8 % 2))
)


def tint(class_id: int) -> str:
    return "#" + TINTS[3 * (class_id % 256) :][:3].hex()


def pixels_of(parts: Mapping[str, bytes]) -> np.ndarray:
    """(H, W, C) from 0 to 255: uint8 RGB, a pair's two dates one after the other, or a slice as float32."""
    if "volume" in parts:
        return slice_pixels(parts)
    pixels = decode_pixels(parts["image"])
    return paired(pixels, decode_pixels(parts["after"])) if "after" in parts else pixels


def paired(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    if before.shape != after.shape:
        raise BadImageError("its two dates differ in size")
    return np.concatenate([before, after], axis=2)


def panels(pixels: np.ndarray) -> list[Image.Image]:
    """One RGB image, or one for each date. Labels are drawn on the last."""
    if pixels.shape[2] == 1:
        return [Image.fromarray(pixels[..., 0].clip(0, 255).astype(np.uint8)).convert("RGB")]
    return [Image.fromarray(pixels[..., first : first + 3]) for first in range(0, pixels.shape[2], 3)]


def overlay(image: Image.Image, mask: np.ndarray, has_background: bool = False) -> Image.Image:
    """The image tinted in its classes' colours. Ignored pixels, and any background, stay as they are."""
    colours = Image.fromarray(mask).resize(image.size, Image.Resampling.NEAREST)
    opacity = colours.point([0 if has_background else 140] + [140] * (IGNORE - 1) + [0])
    colours.putpalette(TINTS)
    return Image.composite(colours.convert("RGB"), image, opacity)


def drawn(
    image: Image.Image, label: Label, classes: Sequence[str], has_background: bool = False, scale: float = 1
) -> Image.Image:
    """The image with its label. `scale` is the factor by which it has been resized."""
    if isinstance(label, np.ndarray):
        return overlay(image, label, has_background)
    pen, size = (
        ImageDraw.Draw(image := image.copy()),
        max(11, min(image.size) // (10 if isinstance(label, int) else 30)),
    )
    font = ImageFont.load_default(size)
    if isinstance(label, int):
        label = [Box(label, (0, 0, (image.width - 1) / scale, (image.height - 1) / scale))] if label >= 0 else []
    for box in label:
        left, top, right, bottom = (side * scale for side in box.box)
        pen.rectangle((left, top, right, bottom), outline=tint(box.class_id), width=max(2, size // 6))
        text = classes[box.class_id] + ("" if box.score is None else f" {box.score:.2f}")
        pen.rectangle((left, top, *pen.textbbox((left + 4, top + 2), text, font)[2:]), tint(box.class_id))
        pen.text((left + 2, top), text, "black", font)
    return image


def side_by_side(images: Sequence[Image.Image]) -> Image.Image:
    return Image.fromarray(np.hstack([np.asarray(image) for image in images]))
