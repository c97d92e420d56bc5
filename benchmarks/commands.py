"""Every command on every task, beside its floor."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import floors
from labelmill import jobs
from labelmill.pipeline.methods import METHODS
from labelmill.storage.location import Location
from labelmill.storage.tasks import KINDS
from measuring import LABELMILL, measure
from sources import write_source

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import servers

TINY = {"encoder": "tiny-untrained", "crop": 56, "rois": 16, "probe": False}
EAGER = {"settings": {"compile": False}}
FEW = 32
Command = tuple[str, list[Location], dict[str, Any], Callable[[], float]]  # its title, arguments, options and floor


def commands(task: str, root: Location, options: argparse.Namespace) -> list[Command]:
    files, data, run, labels, out = (root / name for name in ("files", "set", "run", "labels", "out"))
    settings = ({} if options.real else TINY) | {"validate_every": 10**6}
    given = {"labeled": root / "labeled", "unlabeled": data, "val": root / "val", "steps": options.steps}

    def trains(title: str, out: Location, changes: dict[str, Any], **more: Any) -> Command:
        own = given | more | {"out": out, "settings": settings | changes}
        return title, [], own, partial(floors.training, out, root / "val")

    methods = [name for name, own in METHODS.items() if task in own.tasks] if options.methods else []
    tables, network = partial(floors.reading_tables, labels), partial(floors.predicting, run, data)
    return [
        ("pack", [files, data], {"task": task}, partial(floors.packing, files, root / "copy")),
        ("inspect", [data], {"verify": True}, partial(floors.hashing, data)),
        trains("train", run, {}),
        *(trains(f"train {name}", root / name, {"method": name}) for name in methods),
        trains("scale", root / "sweep", {}, sizes=FEW, seeds=1),
        ("eval", [run, data], EAGER, network),
        ("label", [run, data, labels], EAGER, network),
        ("stats", [labels], {}, tables),
        ("select", [labels, root / "best"], {"by": "balanced", "share": 0.1, "keep_leaks": True}, tables),
        ("export", [labels, out], {}, partial(floors.exporting, labels, out)),
        ("report", [labels], {}, tables),
    ]


def flags(options: dict[str, Any]) -> list[str]:
    plain = {key.replace("_", "-"): value for key, value in options.items() if key != "settings"}
    settings = [f"--set={key}={value}" for key, value in options.get("settings", {}).items()]
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in plain.items()] + settings


def compare(task: str, images: int, root: Location, options: argparse.Namespace) -> None:
    write_source(task, root / "files", images, options.side)
    for first, name in enumerate(("labeled", "val"), 1):
        write_source(task, root / f"{name}-files", FEW, options.side, 1000 * first)
        jobs.pack(root / f"{name}-files", root / name, task=task)
    for title, places, own, floor in commands(task, root, options):
        if (name := title.split()[0]) in options.skip:
            continue
        if options.cli:
            done = measure(*LABELMILL, name, *places, *flags(own), "--json")
            seconds, memory = done.seconds, f", {done.driver_mb:.0f} MB"
        else:
            seconds, memory = floors.timed(partial(getattr(jobs, name), *places, **own)), ""
        least = floor()
        print(
            f"{task} {images} {title}: {seconds:.2f} s, floor {least:.2f} s, {seconds / least:.1f}x{memory}", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[320, 3200])
    parser.add_argument("--side", type=int, default=120, help="the images' height")
    parser.add_argument("--real", action="store_true", help="each task's default network, and not a tiny one")
    parser.add_argument("--cli", action="store_true", help="through the command line, and not the Python API")
    parser.add_argument("--s3", action="store_true", help="in a local S3 server")
    parser.add_argument("--steps", type=int, default=100, help="of a run")
    parser.add_argument("--methods", action="store_true", help="also train by each method")
    parser.add_argument("--skip", nargs="+", default=[], metavar="COMMAND")
    parser.add_argument("--tasks", nargs="+", default=list(KINDS))
    arguments = parser.parse_args()
    with ExitStack() as stack:
        place = scratch = stack.enter_context(tempfile.TemporaryDirectory())
        if arguments.s3:
            port, place = stack.enter_context(servers.s3_server(Path(scratch))), "s3://bench"
            os.environ |= servers.KEYS | {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_DEFAULT_REGION": "us-east-1",
            }
            servers.s3_client(port).create_bucket(Bucket="bench")
        for own in arguments.tasks:
            for count in arguments.images:
                compare(own, count, Location.of(f"{place}/{own}-{count}"), arguments)
