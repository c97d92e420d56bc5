"""The settings that `train` chooses where no recipe does. docs/recipes.md has the measurements behind them."""

import math
from typing import Any, NamedTuple

from ..models.catalog import ENCODERS, PATCH

PAPER_CROP = 518
PAPER_EMA = 0.996
SHORT_RUN, LONG_RUN = 8_000, 160_000  # steps times batch
FEW_LABELS, MANY_LABELS = 50, 5_000  # images


class Data(NamedTuple):
    epoch_images: int  # in the pools, or in the labelled set without one
    short_side: int  # the labelled images' median
    labeled_images: int = 1


def fade(value: float, full: float, gone: float) -> float:
    """From 1 up to `full` to 0 from `gone` on, evenly on a log scale."""
    return min(1.0, max(0.0, math.log(gone / value) / math.log(gone / full)))


def choose(asked: dict[str, Any], data: Data, has_teacher: bool) -> dict[str, Any]:
    """All that only suits a short run or few labels fades out, so that a long run is the published one."""
    steps = asked.get("steps") or max(asked["min_steps"], asked["epochs"] * (data.epoch_images // asked["batch"]))
    short, few = fade(steps * asked["batch"], SHORT_RUN, LONG_RUN), fade(data.labeled_images, FEW_LABELS, MANY_LABELS)
    method = asked["method"]
    teaches_itself = method not in ("supervised", "self-training") and not has_teacher
    return {
        "steps": steps,
        "crop": min(PAPER_CROP, max(2 * PATCH, data.short_side // PATCH * PATCH)),
        "validate_every": max(200, math.ceil(steps / 10)),
        # The encoder knows more than a short run can teach it, so start from that and change its later half faster.
        "probe": short > 0,
        "frozen_share": 0 if ENCODERS[asked["encoder"]].changes else round(0.5 * short, 2),
        "lr": round(5e-6 * 3**short, 7),
        "head_lr_factor": round(40 + 30 * short),
        "balance": round(short * (0.15 + 0.3 * few), 2),
        "rescale": round(2 - 0.5 * short, 2),
        # A young teacher's labels do harm, and so does a teacher that remembers most of a short run.
        "burn_in": round(short * min(steps // 2, 500)) if teaches_itself else 0,
        "ema": round(min(PAPER_EMA, max(0.0, 1 - 20 / steps)), 6),
        # Until the labels have been learnt, the pool must not take their place in the batch.
        "labeled_ratio": 2 if short > 0.5 and teaches_itself else 1,
        "teacher_scale": round(1 + 0.5 * short, 2),
        "threshold": 0.0 if method == "self-training" else round(0.95 - 0.35 * short, 2),
        "steer": short > 0 and teaches_itself,
    }
