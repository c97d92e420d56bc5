"""`pack` beside `tar`, and the memory that a COCO-sized annotation file takes."""

import io
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
from labelmill.jobs.scenes import draw_scene
from measuring import LABELMILL, measure

REPEATS = 5


def jpegs(size: tuple[int, int], count: int = 50) -> list[bytes]:
    sinks = [io.BytesIO() for _ in range(count)]
    for seed, sink in enumerate(sinks):
        draw_scene(np.random.default_rng(seed))[0].resize(size).save(sink, "JPEG", quality=95)
    return [sink.getvalue() for sink in sinks]


def beside_tar(folder: Path, count: int, size: tuple[int, int]) -> None:
    (source := folder / "photos").mkdir()
    files = jpegs(size)
    for number in range(count):
        (source / f"{number:07d}.jpg").write_bytes(files[number % len(files)])
    commands = {
        "tar": ["tar", "cf", folder / "out/photos.tar", "-C", folder, "photos"],
        "pack": [*LABELMILL, "pack", source, folder / "out/set", "--json"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(REPEATS):
        for name, command in commands.items():
            (folder / "out").mkdir()
            os.sync()
            seconds[name].append(measure(*command).seconds)
            shutil.rmtree(folder / "out")
    times = ", ".join(f"{n} {statistics.median(s):.2f} s ({min(s):.2f} to {max(s):.2f})" for n, s in seconds.items())
    print(f"{count:,} JPEGs of {statistics.mean(map(len, files)) / 1000:.0f} kB: {times}", flush=True)
    shutil.rmtree(source)


def coco_sized(folder: Path, images: int = 118_287, annotations: int = 860_001) -> None:
    """As many images and annotations as train2017, and as many bytes. The images are small, to save disk."""
    (folder / "coco/train2017").mkdir(parents=True)
    (folder / "coco/annotations").mkdir()
    rng, (image,) = np.random.default_rng(0), jpegs((160, 120), 1)
    for number in range(images):
        (folder / f"coco/train2017/{number:012d}.jpg").write_bytes(image)
    angles = np.linspace(0, 2 * np.pi, 31)
    circles = [rng.uniform(40, 80, 2) + rng.uniform(5, 35) * np.c_[np.cos(angles), np.sin(angles)] for _ in range(500)]
    outlines = [json.dumps([circle.round(2).ravel().tolist()], separators=(",", ":")) for circle in circles]
    file = folder / "coco/annotations/instances_train2017.json"
    with file.open("w") as sink:
        categories = [{"id": number, "name": f"thing {number}"} for number in range(1, 81)]
        entries = [{"id": n, "file_name": f"{n:012d}.jpg", "width": 160, "height": 120} for n in range(images)]
        sink.write(json.dumps({"categories": categories, "images": entries})[:-1] + ',"annotations":[')
        for n in range(annotations):
            fields = {"id": n, "image_id": n % images, "category_id": 1 + n % 80, "iscrowd": 0, "area": 702.1057499}
            fields["bbox"] = [473.07, 395.93, 38.65, 28.67]
            sink.write("," * bool(n) + json.dumps(fields)[:-1] + f',"segmentation":{outlines[n % 500]}}}')
        sink.write("]}")
    done = measure(*LABELMILL, "pack", folder / "coco", folder / "set", "--json")
    print(
        f"COCO JSON of {file.stat().st_size / 1e6:.0f} MB, {done.result['images']:,} images: {done.seconds:.0f} s, "
        f"peak {done.driver_mb:.0f} MB in the driver and {done.worker_mb:.0f} MB in a worker"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        beside_tar(Path(scratch), 20_000, (640, 480))
        beside_tar(Path(scratch), 100_000, (224, 168))
        coco_sized(Path(scratch))
