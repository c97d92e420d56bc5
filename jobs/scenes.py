"""Synthetic street scenes with exact masks, for the demo."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

CLASSES = ["sky", "car", "grass", "house", "road", "tree"]
WIDTH, HEIGHT = 224, 168
_FINE = 2  # drawn at twice the size, for smooth edges


class _Canvas:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        size = (WIDTH * _FINE, HEIGHT * _FINE)
        self.image, self.mask = Image.new("RGB", size), Image.new("L", size)

    def paint(self, shape: str, points: list[float], name: str, colour: tuple[int, int, int], spread: int = 20) -> None:
        fill = tuple(np.clip(colour + self.rng.integers(-spread, spread + 1, 3), 0, 255).tolist())
        targets: list[tuple[Image.Image, Any]] = [(self.image, fill), (self.mask, CLASSES.index(name))]
        for target, value in targets:
            getattr(ImageDraw.Draw(target), shape)([_FINE * point for point in points], fill=value)


def draw_scene(rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """An image and its mask."""
    canvas = _Canvas(rng)
    horizon = rng.uniform(60, 85)
    kerb, slope = horizon + rng.uniform(25, 40), rng.uniform(-10, 10)
    canvas.paint("rectangle", [0, 0, WIDTH, horizon], "sky", (140, 185, 230), 30)
    for x, y in rng.uniform((0, 0), (WIDTH, horizon - 25), (3, 2)).tolist():
        canvas.paint("ellipse", [x, y, x + rng.uniform(25, 55), y + 12], "sky", (240, 240, 245), 8)
    canvas.paint("rectangle", [0, horizon, WIDTH, HEIGHT], "grass", (120, 165, 75), 25)
    canvas.paint(
        "polygon", [0, kerb, WIDTH, kerb + slope, WIDTH, kerb + slope + 42, 0, kerb + 42], "road", (85, 85, 90), 12
    )
    for x in range(0, WIDTH, 32):
        y = kerb + 21 + slope * x / WIDTH
        canvas.paint("rectangle", [x, y, x + 14, y + 1.5], "road", (235, 235, 225), 8)
    for draw, most in ((_house, 2), (_tree, 3)):
        for x in rng.uniform(-10, WIDTH - 25, rng.integers(1, most + 1)).tolist():
            draw(canvas, x, horizon + rng.uniform(6, 18), rng.uniform(0.8, 1.4))
    for lane in range(rng.integers(1, 3)):
        x = rng.uniform(-10, WIDTH - 45)
        _car(canvas, x, kerb + 16 + 20 * lane + slope * x / WIDTH, rng.uniform(0.9, 1.4))

    pixels = np.asarray(canvas.image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.2))).reduce(_FINE))
    pixels = pixels * rng.uniform(0.65, 1.15) + rng.normal(0, 5, pixels.shape)
    mask = canvas.mask.resize((WIDTH, HEIGHT), Image.Resampling.NEAREST)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask


def _house(canvas: _Canvas, x: float, ground: float, scale: float) -> None:
    width, eaves = 48 * scale, ground - 30 * scale
    canvas.paint("rectangle", [x, eaves, x + width, ground], "house", (200, 175, 150), 50)
    canvas.paint(
        "polygon", [x - 4, eaves, x + width + 4, eaves, x + width / 2, eaves - 18 * scale], "house", (140, 65, 50), 30
    )
    for left in (x + 0.15 * width, x + 0.6 * width):
        canvas.paint("rectangle", [left, eaves + 7, left + width / 4, eaves + 7 + 10 * scale], "house", (60, 85, 120))


def _tree(canvas: _Canvas, x: float, ground: float, scale: float) -> None:
    canvas.paint("rectangle", [x - 2.5 * scale, ground - 22 * scale, x + 2.5 * scale, ground], "tree", (95, 65, 40))
    for dx, dy in canvas.rng.normal(0, 6 * scale, (7, 2)).tolist():
        y, radius = ground - 32 * scale + dy, 9 * scale
        canvas.paint("ellipse", [x + dx - radius, y - radius, x + dx + radius, y + radius], "tree", (45, 105, 50))


def _car(canvas: _Canvas, x: float, ground: float, scale: float) -> None:
    def at(*points: float) -> list[float]:
        return [ground - scale * p if n % 2 else x + scale * p for n, p in enumerate(points)]

    body = at(0, 3, 0, 12, 9, 13, 14, 21, 31, 21, 37, 13, 46, 11, 46, 3)
    canvas.paint("polygon", body, "car", (140, 120, 130), 115)
    canvas.paint("polygon", at(12, 13, 15.5, 19, 30, 19, 34, 13), "car", (170, 205, 225))
    for left in (6, 31):
        canvas.paint("ellipse", at(left, 8, left + 9, -1), "car", (25, 25, 25), 8)
