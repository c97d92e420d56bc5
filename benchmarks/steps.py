"""`steps.py [CASE...]`: a training step of each method and task, against the arithmetic that it does."""

import statistics
import sys
import tempfile
import time
from typing import Any

from labelmill import jobs
from labelmill.pipeline.learner import Learner
from labelmill.storage.location import Location
from sources import write_source
from torch.utils.flop_counter import FlopCounterMode

STEPS = 8
SETTINGS = {"batch": 4, "crop": 224, "adapt": False, "burn_in": 0, "ramp": 0, "threshold": 0}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    **{
        own: ("segmentation", {"method": own})
        for own in ("unimatch-v2", "unimatch-v1", "u2pl", "augseg", "fixmatch", "supervised")
    },
    "deeplab": ("segmentation", {"encoder": "resnet50.a1_in1k"}),
    **{task: (task, {}) for task in ("change", "medical", "classification", "detection")},
}


def measured(task: str, settings: dict[str, Any], root: Location) -> tuple[list[float], float]:
    """The seconds of all steps but the first two, and the GFLOP of the second."""
    step, seconds, counter = Learner.step, [], FlopCounterMode(display=False)

    def timed(self: Learner, number: int, batch: Any) -> Any:
        if number == 1:
            with counter:
                return step(self, number, batch)
        began, ratios = time.monotonic(), step(self, number, batch)
        ratios["loss"].tolist()  # which waits for a GPU
        seconds.append(time.monotonic() - began)
        return ratios

    write_source(task, root / "files", 8, 240)
    jobs.pack(root / "files", root / "set", task=task)
    Learner.step = timed
    jobs.train(
        labeled=root / "set", unlabeled=root / "set", out=root / "run", steps=STEPS, workers=1, settings=settings
    )
    Learner.step = step
    return seconds[1:], counter.get_total_flops() / 1e9


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            times, gflop = measured(CASES[name][0], SETTINGS | CASES[name][1], Location(scratch))
        median = statistics.median(times)
        spread = f"{median:.2f} s ({min(times):.2f} to {max(times):.2f})"
        print(f"{name}: {spread}, {gflop:.0f} GFLOP, {gflop / median:.0f} GFLOP/s", flush=True)
