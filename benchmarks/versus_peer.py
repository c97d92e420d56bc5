"""Labelmill beside the official UniMatch V2 code, in alternating runs on synthetic images."""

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
from labelmill.models.catalog import fetch_pretrained
from measuring import measure
from PIL import Image

HERE = Path(__file__).resolve().parent
PICTURES = {
    "coco": [(640, 480)],
    "mixed": [(640, 480), (427, 640), (500, 375), (640, 426), (612, 612), (333, 500), (640, 360)],
    "cityscapes": [(2048, 1024)],
}
VARIANTS = {
    "train": ("shipped", "tuned", "ours"),
    "label": ("shipped", "tuned", "ours, short job", "ours"),  # by default, a job of 1,000 images is compiled
    "load": ("shipped", "ours"),
}


def prepare(options: argparse.Namespace) -> None:
    """The same files for both, in the current folder."""
    for folder in ("images", "masks", "splits/coco"):
        Path(folder).mkdir(parents=True)
    sizes, suffix = PICTURES[options.pictures], "png" if options.pictures == "cityscapes" else "jpg"
    for number in range(count := max(16, options.images + 1, max(8, options.steps + 2) * options.batch)):
        rng, size = np.random.default_rng(number), sizes[number % len(sizes)]
        image, mask = draw_scene(rng)
        grainy = np.asarray(image.resize(size)) + rng.normal(0, 0.7 if suffix == "png" else 4, (*size[::-1], 3))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(
            f"images/{number}.{suffix}", quality=95, compress_level=3
        )
        mask.resize(size, Image.Resampling.NEAREST).save(f"masks/{number}.png")
    for file in ("list.txt", "splits/coco/val.txt"):
        Path(file).write_text("\n".join(f"images/{n}.{suffix} masks/{n}.png" for n in range(count)))
    Path("classes.txt").write_text("\n".join(f"c{number}" for number in range(options.classes)))
    jobs.pack(".", "set", list="list.txt", shard_size=count)
    settings = {"encoder": options.encoder, "crop": 28, "batch": 2, "inference": "whole"}
    if "label" in options.works:
        jobs.train(labeled="set", out="model", steps=1, workers=1, settings=settings)


def compare(work: str, options: argparse.Namespace) -> None:
    job = {name: getattr(options, name) for name in ("encoder", "classes", "crop", "batch", "steps", "compile")}
    job |= {
        "images": 64 if work == "load" else options.images,
        "pretrained": fetch_pretrained(options.encoder),
    }
    runs = {variant: [] for variant in VARIANTS[work] if variant != options.skip}
    for _ in range(options.repeats):
        for variant, done in runs.items():
            script = [HERE / "ours.py", work] if "ours" in variant else [HERE / "peer.py", options.peer, work, variant]
            own = job | {"compile": variant == "ours"} if work == "label" else job
            done.append(measure(sys.executable, *script, json.dumps(own)))
    ours = statistics.median(run.result["seconds"] for run in runs["ours"])
    limit = 0 if work == "load" else measure(sys.executable, HERE / "ours.py", f"{work}_limit", json.dumps(job)).result
    for variant, done in runs.items():
        seconds, others = [run.result["seconds"] for run in done], dict(done[0].result, seconds=None)
        median, extras = statistics.median(seconds), [f"{name} {value:.4g}" for name, value in others.items() if value]
        share = [f"{limit['seconds'] / median:.0%} of the limit"] if limit else []
        spread, peak = f"{median:.4g} s ({min(seconds):.4g} to {max(seconds):.4g})", max(run.driver_mb for run in done)
        print(
            f"{work} {variant}: {spread}",
            f"{median / ours:.2f}x ours",
            f"peak {peak:.0f} MB",
            *share,
            *extras,
            sep=", ",
            flush=True,
        )
    if limit:
        print(
            f"{work} limit: {limit['gflop']:.0f} GFLOP at {limit['gflop'] / limit['seconds']:.0f} GFLOP/s", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, type=lambda text: Path(text).resolve(), help="your checkout of it")
    parser.add_argument("--encoder", default="dinov2-small")
    for name, default in {"classes": 81, "crop": 518, "batch": 2, "steps": 1, "images": 6, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--pictures", default="coco", choices=PICTURES)
    parser.add_argument("--skip", default="", help="a variant that would not fit in memory")
    parser.add_argument("--compile", action="store_true", help="as a long run on a GPU does by default")
    parser.add_argument("works", nargs="*", default=list(VARIANTS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        prepare(arguments)
        for name in arguments.works:
            compare(name, arguments)
