"""`methods.py ARGUMENTS...`: `labelmill train ARGUMENTS` with each method on two workers: score, time and memory."""

import sys
import tempfile

import numpy as np
import pyarrow.parquet as pq
from measuring import LABELMILL, measure

RESNET = ["--set=encoder=resnet50.a1_in1k"]
RUNS = [
    *([f"--set=method={own}"] for own in ("supervised", "fixmatch", "unimatch-v2", "unimatch-v1", "u2pl", "augseg")),
    *([f"--set=method={own}", *RESNET] for own in ("supervised", "unimatch-v1")),
]

if __name__ == "__main__":
    for flags in RUNS:
        with tempfile.TemporaryDirectory() as out:
            run = measure(*LABELMILL, "train", *sys.argv[1:], *flags, "--workers=2", "--out", out, "--json")
            seconds = np.median(pq.read_table(f"{out}/metrics/train")["seconds"][run.result["config"]["burn_in"] :])
        print(*flags, f"{run.result['miou']:.1f} mIoU, {seconds:.2f} s a step, {run.worker_mb:.0f} MB", flush=True)
