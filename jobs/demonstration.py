"""`labelmill demo`: the whole job on synthetic scenes."""

import io
import time
from itertools import islice

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..storage.dataset import Dataset
from ..storage.documents import Document, require_empty
from ..storage.images import decode_image, decode_plane
from ..storage.location import Location, Where
from ..storage.pictures import overlay, tint
from ..storage.readings import mask_of
from .cluster import connect, local_gpus
from .console import Result, note, timing
from .labeling import label
from .packing import pack
from .reporting import report
from .scenes import CLASSES, HEIGHT, WIDTH, draw_scene
from .statistics import stats
from .training import train

SCENES = {"labeled": 12, "val": 16, "pool": 96}
SETTINGS = {"steps": 60, "crop": 140, "batch": 4}
PICTURED = 5


class Demo(Document):
    """Marks a folder as the demo's, so that running it again continues."""

    FILE = "demo.json"
    FORMAT = "labelmill-demo"


def demo(out: Where = "labelmill-demo") -> Result:
    """Draw scenes, pack them, train DINOv2-S on two Ray workers, label the pool, and report on the result."""
    began, root = time.monotonic(), Location.of(out)
    if not Demo.find(root):
        require_empty(root, "demo")
        Demo().save(root)
    note("Drawing synthetic scenes: {labeled} labelled, {val} to validate on, {pool} unlabelled.".format(**SCENES))
    classes = root / "scenes/classes.txt"
    classes.write("".join(f"{name}\n" for name in CLASSES).encode())
    for seed, (split, count) in enumerate(SCENES.items()):
        scenes, has_masks = root / f"scenes/{split}", split != "pool"
        for number in range(count):
            image, mask = draw_scene(np.random.default_rng([seed, number]))
            _save(image, scenes / f"images/{number:03d}.jpg")
            if has_masks:
                _save(mask, scenes / f"masks/{number:03d}.png")
        pack(
            scenes / "images",
            root / split,
            masks=scenes / "masks" if has_masks else None,
            classes=classes if has_masks else None,
            shard_size=24,
        )

    workers = min(2, local_gpus() or 2)
    with connect(workers):
        run = train(
            labeled=root / "labeled",
            unlabeled=root / "pool",
            val=root / "val",
            out=root / "run",
            workers=workers,
            settings=SETTINGS,
        )
        note("Labelling the pool.")
        labels = label(root / "run", root / "pool", root / "labels", workers=workers)
    summary = stats(root / "labels")
    _save(_picture(Dataset.open(root / "labels")), root / "result.png")
    page = report(root / "labels", out=root / "report.html")
    return {
        "data": "synthetic",
        **{key: run[key] for key in ("steps", "last_miou", "miou")},
        "images": labels["images"],
        **{key: summary[key] for key in ("estimated_accuracy", "confidence_percent", "kept_percent")},
        **timing(began),
        "picture": (root / "result.png").url,
        "report": page["report"],
    }


def _save(image: Image.Image, file: Location) -> None:
    sink = io.BytesIO()
    image.save(sink, "PNG" if file.name.endswith(".png") else "JPEG", quality=92)
    file.write(sink.getvalue())


def _picture(labels: Dataset) -> Image.Image:
    """A few pool images above their model-made labels and the model's confidence."""
    gap, caption, font = 8, 26, ImageFont.load_default(15)
    page = Image.new("RGB", (gap + PICTURED * (WIDTH + gap), 3 * (HEIGHT + caption) + gap), "white")
    pen = ImageDraw.Draw(page)
    for row, title in enumerate(("Unlabelled synthetic scenes", "Model-made labels", "Confidence (dark is unsure)")):
        pen.text((gap, row * (HEIGHT + caption) + 5), title, "black", font)
    for number, name in enumerate(CLASSES):
        x, y = page.width - 80 * (len(CLASSES) - number), HEIGHT + caption + 5
        pen.rectangle((x, y + 2, x + 14, y + 16), tint(number))
        pen.text((x + 20, y), name, "black", font)
    for column, sample in enumerate(islice(labels.scan(labels.manifest.parts), PICTURED)):
        image = decode_image(sample.parts["image"])
        confidence = decode_plane(sample.parts["confidence"]).point([min(255, v * 255 // 99) for v in range(256)])
        for row, tile in enumerate((image, overlay(image, mask_of(sample, 0)), confidence)):
            page.paste(tile, (gap + column * (WIDTH + gap), caption + row * (HEIGHT + caption)))
    return page
