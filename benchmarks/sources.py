"""Synthetic sources for every task, of any size. A few scenes are drawn, and their files are repeated."""

import gzip
import io
from collections.abc import Iterator
from functools import cache

import nibabel
import numpy as np
from labelmill.jobs.scenes import CLASSES, draw_scene
from labelmill.storage.ahead import map_ahead
from labelmill.storage.location import Location
from PIL import Image

DISTINCT = 64
SLICES = 32


def encoded(image: Image.Image, form: str) -> bytes:
    image.save(sink := io.BytesIO(), form, quality=92)
    return sink.getvalue()


def nifti(planes: list[Image.Image], kind: type) -> bytes:
    return gzip.compress(nibabel.Nifti1Image(np.stack(planes, 2).astype(kind), np.eye(4)).to_bytes(), 1)


@cache
def drawn(seed: int, side: int) -> tuple[Image.Image, Image.Image]:
    image, mask = draw_scene(np.random.default_rng(seed))
    size = (side * 4 // 3, side)
    grainy = np.asarray(image.resize(size)) + np.random.default_rng(seed).normal(0, 4, (*size[::-1], 3))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8)), mask.resize(size, Image.Resampling.NEAREST)


@cache
def sample(task: str, seed: int, side: int) -> dict[str, bytes]:
    """Files by name, with a gap for the sample's number."""
    image, mask = drawn(seed, side)
    if task == "medical":
        scenes = [drawn(seed + depth, side) for depth in range(SLICES)]
        images, masks = [own.convert("L") for own, _ in scenes], [own for _, own in scenes]
        return {"imagesTr/{}.nii.gz": nifti(images, np.int16), "labelsTr/{}.nii.gz": nifti(masks, np.uint8)}
    jpeg = encoded(image, "JPEG")
    if task == "classification":
        return {f"{CLASSES[seed % len(CLASSES)]}/{{}}.jpg": jpeg}
    if task == "change":
        changed = encoded(mask.point(lambda value: 255 * (value > 1)), "PNG")
        return {"A/{}.jpg": encoded(drawn(seed + 1, side)[0], "JPEG"), "B/{}.jpg": jpeg, "label/{}.png": changed}
    if task == "detection":
        boxes = {name: mask.point(lambda value, n=n: value == n).getbbox() for n, name in enumerate(CLASSES)}
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        objects = (
            f"<object><name>{k}</name><bndbox>{corners.format(*x)}</bndbox></object>" for k, x in boxes.items() if x
        )
        return {
            "JPEGImages/{}.jpg": jpeg,
            "Annotations/{}.xml": f"<annotation>{''.join(objects)}</annotation>".encode(),
        }
    return {"images/{}.jpg": jpeg, "masks/{}.png": encoded(mask, "PNG")}


def write_source(task: str, root: Location, images: int, side: int, first_seed: int = 0) -> None:
    def files() -> Iterator[tuple[Location, bytes]]:
        for number in range(-(-images // SLICES) if task == "medical" else images):
            for name, data in sample(task, first_seed + number % DISTINCT, side).items():
                yield root / name.format(f"{number:07d}"), data

    list(map_ahead(lambda file: file[0].write(file[1]), files(), root.threads))
