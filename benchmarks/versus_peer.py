"""Labelmill beside the official UniMatch V2 code, in alternating runs on synthetic 640x480 JPEGs."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from labelmill import jobs
from labelmill.jobs.scenes import draw_scene
from labelmill.models.catalog import ENCODERS, fetch_pretrained
from measuring import measure
from PIL import Image

HERE = Path(__file__).resolve().parent
VARIANTS = {"train": ("shipped", "tuned", "ours"), "label": ("shipped", "tuned", "ours"), "load": ("shipped", "ours")}


def prepare(options: argparse.Namespace) -> None:
    """The same files for both, in the current folder."""
    for folder in ("images", "masks", "splits/coco"):
        Path(folder).mkdir(parents=True)
    for number in range(count := max(32, 8 * options.batch)):
        image, mask = draw_scene(np.random.default_rng(number))
        image.resize((640, 480)).save(f"images/{number}.jpg", quality=95)
        mask.resize((640, 480), Image.Resampling.NEAREST).save(f"masks/{number}.png")
    for file in ("list.txt", "splits/coco/val.txt"):
        Path(file).write_text("\n".join(f"images/{n}.jpg masks/{n}.png" for n in range(count)))
    Path("classes.txt").write_text("\n".join(f"c{number}" for number in range(options.classes)))
    jobs.pack(".", "set", list="list.txt", shard_size=count)
    settings = {"encoder": options.encoder, "crop": 28, "batch": 2, "inference": "whole"}
    jobs.train(labeled="set", out="model", steps=1, workers=1, settings=settings)


def compare(work: str, options: argparse.Namespace) -> None:
    job = {name: getattr(options, name) for name in ("encoder", "classes", "crop", "batch", "steps")}
    job |= {
        "images": 200 if work == "load" else options.images,
        "pretrained": fetch_pretrained(ENCODERS[options.encoder]),
    }
    runs = {variant: [] for variant in VARIANTS[work]}
    for _ in range(options.repeats):
        for variant, done in runs.items():
            script = [HERE / "ours.py", work] if variant == "ours" else [HERE / "peer.py", options.peer, work, variant]
            done.append(measure(sys.executable, *script, json.dumps(job)))
    ours = statistics.median(run.result["seconds"] for run in runs["ours"])
    for variant, done in runs.items():
        seconds = [run.result["seconds"] for run in done]
        size = f", {done[0].result['bytes'] / 1e6:.1f} MB a sample" if work == "load" else ""
        print(
            f"{work} {variant}: {statistics.median(seconds):.4g} s ({min(seconds):.4g} to {max(seconds):.4g}), "
            f"{statistics.median(seconds) / ours:.2f}x ours, peak {max(run.driver_mb for run in done):.0f} MB{size}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, type=lambda text: Path(text).resolve(), help="your checkout of it")
    parser.add_argument("--encoder", default="dinov2-small")
    for name, default in {"classes": 81, "crop": 518, "batch": 2, "steps": 1, "images": 6, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("works", nargs="*", default=list(VARIANTS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        prepare(arguments)
        for name in arguments.works:
            compare(name, arguments)
