"""Small synthetic inputs, and readers that do not go through the code under test."""

import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

CLASSES = ["ground", "box", "bar"]
COLOURS = np.array([[40, 120, 40], [220, 40, 40], [40, 40, 220]])
TINY = {"encoder": "tiny-untrained", "crop": 42, "batch": 4, "precision": "fp32", "lr": 2e-4, "threshold": 0.4}
# The published recipe, without what the default one adds for short runs.
PLAIN = {"probe": False, "balance": 0, "rescale": 2, "teacher_scale": 1, "steer": False, "frozen_share": 0}
PLAIN |= {"labeled_ratio": 1, "head_lr_factor": 40}


def scene(seed, size=(60, 45)):
    """An image whose colours give its classes away, and its mask."""
    rng, (width, height) = np.random.default_rng(seed), size
    mask = np.zeros((height, width), np.uint8)
    for value, share in ((1, 0.5), (2, 0.35)):
        top, left = rng.integers(height // 2), rng.integers(width // 2)
        mask[top : top + int(height * share), left : left + int(width * share)] = value
    return (COLOURS[mask] + rng.integers(-20, 20, (height, width, 3))).astype(np.uint8), mask


def encoded(pixels, form="PNG", **options):
    sink = io.BytesIO()
    (Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).save(sink, form, **options)
    return sink.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray | Image.Image):
        content = encoded(content, "JPEG" if path.suffix.lower() in (".jpg", ".jpeg") else "PNG")
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_scenes(folder, count, first=0, sizes=((60, 45),)):
    """`folder/pictures`, `folder/truth` and `folder/names.txt`. Returns the options that pack them with masks."""
    for number in range(first, first + count):
        image, mask = scene(number, sizes[number % len(sizes)])
        put(folder / f"pictures/{number:03d}.jpg", image)
        put(folder / f"truth/{number:03d}.png", mask)
    return {"masks": folder / "truth", "classes": put(folder / "names.txt", "\n".join(CLASSES))}


def write_tar(path, members, mode="w", form=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=form) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def read_index(dataset):
    manifest = json.loads((dataset / "manifest.json").read_text())
    return [row for file in manifest["indexes"] for row in pq.read_table(dataset / file).to_pylist()]


def stored(dataset, part):
    """Each sample's bytes by name, found as the format's documentation says."""
    found = {}
    for row in read_index(dataset):
        with open(Path(dataset, row[f"{part}_file"]), "rb") as file:
            file.seek(row[f"{part}_offset"])
            assert row["name"] not in found
            found[row["name"]] = file.read(row[f"{part}_size"])
    return found


def stored_planes(dataset, part="mask"):
    return {name: np.asarray(Image.open(io.BytesIO(data))) for name, data in stored(dataset, part).items()}


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)


def undecodable_jpeg():
    """Its header and ending are sound, so only decoding shows that it is broken."""
    data = encoded(scene(0)[0], "JPEG")
    start = data.index(b"\xff\xda") + 14
    return data[: start + 20] + b"\xff\xc0\x00\x03\x00" * 20 + b"\xff\xd9"


def command(*arguments):
    return [sys.executable, "-m", "labelmill.jobs", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=600, **options)


def as_flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def weight_distance(ours, theirs):
    """The mean difference between two checkpoints' students and teachers.

    Not the largest: where a gradient is mere rounding noise, Adam makes a full step of it. In these tests rounding
    gives under 1e-6, and one step with other samples gives over 1e-4.
    """
    # Attention ignores the keys' bias, so its whole gradient is such noise.
    names = [name for name in theirs if name.startswith(("student", "teacher")) and "qkv.bias" not in name]
    return np.concatenate([(ours[name] - theirs[name]).abs().numpy().ravel() for name in names]).mean()


def stand_in(function, widths=(8,)):
    """A function in the place of a network."""
    function.patch, function.encoder = 1, SimpleNamespace(widths=widths)
    return function
