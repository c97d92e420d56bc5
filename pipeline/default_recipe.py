"""The settings that `train` chooses where no recipe does. docs/recipes.md has the measurements behind them."""

import math
from typing import Any, NamedTuple

from ..models.catalog import Architecture

PAPER_CROP = 518
PAPER_EMA = 0.996
SHORT_RUN, LONG_RUN = 8_000, 160_000  # steps times batch
FEW_LABELS, MANY_LABELS = 50, 5_000  # images
LEAST_BOX = 24  # pixels on a side, that a class's usual box keeps when a short run reduces the images
LEAST_DETECTOR_CROP = 56  # so that the halved view keeps two cells a side up to the encoder's last stage


class Usual(NamedTuple):
    method: str  # with a pool
    encoder: str
    epochs: int = 20
    min_steps: int = 1000


TASK_DEFAULTS = {
    "segmentation": Usual("unimatch-v2", "dinov2-small"),
    "change": Usual("unimatch-v2", "dinov2-small", min_steps=400),
    "medical": Usual("unimatch-v1", "unet"),
    "classification": Usual("unimatch-v2", "dinov2-small", epochs=2, min_steps=200),
    "detection": Usual("pseco", "resnet50.a1_in1k", min_steps=400),
}


class Data(NamedTuple):
    epoch_images: int  # in the pools, or in the labelled set without one
    short_side: int  # the labelled images' median
    labeled_images: int = 1
    task: str = "segmentation"
    box_share: float = 0  # of the short side: the median box of the class whose boxes are smallest


def fade(value: float, full: float, gone: float) -> float:
    """From 1 up to `full` to 0 from `gone` on, evenly on a log scale."""
    return min(1.0, max(0.0, math.log(gone / value) / math.log(gone / full)))


def choose(asked: dict[str, Any], data: Data, encoder: Architecture, has_teacher: bool) -> dict[str, Any]:
    """All that only suits a short run or few labels fades out, so that a long run is the published one."""
    steps = asked.get("steps") or max(asked["min_steps"], asked["epochs"] * (data.epoch_images // asked["batch"]))
    short = fade(steps * asked["batch"], SHORT_RUN, LONG_RUN) if asked["adapt"] else 0
    method, few = asked["method"], fade(data.labeled_images, FEW_LABELS, MANY_LABELS)
    teaches_itself = method not in ("supervised", "self-training") and not has_teacher
    chosen = {
        "steps": steps,
        "crop": min(PAPER_CROP, data.short_side),
        "validate_every": max(200, math.ceil(steps / 10)),
        "head": {"unet": "unet", "staged": "deeplabv3plus"}.get(encoder.family, "dpt"),
        "inference": "window" if encoder.is_fixed else None,
        # The encoder knows more than a short run can teach it, so start from that and change its later half faster.
        "probe": short > 0,
        "frozen_share": round(0.5 * short * encoder.is_pretrained, 2),
        "freeze_norm": short > 0.5 and encoder.is_pretrained,
        "lr": round(5e-6 * 3**short, 7),
        "head_lr_factor": round(40 + 30 * short),
        "warmup": 0,
        "balance": round(short * (0.15 + 0.3 * few), 2),
        "rescale": round(2 - 0.5 * short, 2),
        "mirror": True,
        # A young teacher's labels do harm, and so does a teacher that remembers most of a short run.
        "burn_in": round(short * min(steps // 2, 500)) if teaches_itself else 0,
        "ramp": 0,
        "ema": round(min(PAPER_EMA, max(0.0, 1 - 20 / steps)), 6),
        "labels_from": "student" if method == "unimatch-v1" else "teacher",
        # Until the labels have been learnt, the pool must not take their place in the batch.
        "labeled_ratio": 2 if short > 0.5 and teaches_itself else 1,
        "unlabeled_weight": 1,
        "teacher_scale": 1 if encoder.is_fixed else round(1 + 0.5 * short, 2),
        "threshold": round(0.95 - 0.35 * short, 2),
        "steer": short > 0 and teaches_itself,
        "dice": False,
        "queue": round(30_000 / 15**short),
        "rois": round(512 / 4**short),
        "true_proposals": short > 0,
    }
    if encoder.family == "staged":
        chosen |= {"lr": 1e-4, "head_lr_factor": 10}
    if encoder.family == "unet":
        chosen |= {"lr": 2e-3, "head_lr_factor": 1, "probe": False, "warmup": 0.02}
    chosen |= _FOR_TASK[data.task](chosen, data, short)
    if method == "pseco":
        chosen |= {"ramp": min(2000, steps // 10), "unlabeled_weight": round(2 / 4**short, 2)}
        chosen["burn_in"] = max(chosen["burn_in"], min(5000, steps // 20) * teaches_itself)
    if method == "self-training" and data.task != "detection":
        chosen["threshold"] = 0
    unit = encoder.patch * (2 if data.task == "detection" else 1)
    return chosen | {"crop": unit * max(2, max(chosen["crop"], 28) // unit)}


def _change(chosen: dict[str, Any], data: Data, short: float) -> dict[str, Any]:
    return {"rescale": 1.2, "teacher_scale": 1} | ({} if short else {"labels_from": "student"})


def _medical(chosen: dict[str, Any], data: Data, short: float) -> dict[str, Any]:
    """Anatomy has an orientation, which a short run has no time to learn to do without."""
    views = {"crop": min(256, max(64, data.short_side)), "inference": "resize", "mirror": short < 0.5}
    views |= {"rescale": round(1 + 0.2 * short, 2), "teacher_scale": 1}
    return views | {"dice": True, "balance": 0, "threshold": 0.95, "steer": False}


def _classification(chosen: dict[str, Any], data: Data, short: float) -> dict[str, Any]:
    """Pretrained encoders see little in a thumbnail until it is enlarged. A few labels soon spoil what they know."""
    views = {"crop": 224, "inference": None, "teacher_scale": 1}
    rates = {"lr": round(chosen["lr"] / 10**short, 8), "head_lr_factor": 40, "warmup": round(0.1 * short, 2)}
    return views | rates | {"balance": 0, "steer": False, "threshold": round(0.95 - 0.15 * short, 2)}


def _detection(chosen: dict[str, Any], data: Data, short: float) -> dict[str, Any]:
    full = min(800, max(LEAST_DETECTOR_CROP, data.short_side))
    least = min(full, max(192, LEAST_BOX / data.box_share)) if data.box_share else full
    views = {"crop": 32 * math.ceil(full * (least / full) ** short / 32), "inference": None, "teacher_scale": 1}
    rates = {"head_lr_factor": round(chosen["head_lr_factor"] / 2), "warmup": round(0.003 + 0.05 * short, 3)}
    encoder = {"probe": False, "freeze_norm": True, "frozen_share": min(0.15, chosen["frozen_share"])}
    return views | rates | encoder | {"threshold": 0.5, "balance": 0, "steer": False, "rescale": 1.5 - short / 4}


_FOR_TASK = {
    "segmentation": lambda *_: {},
    "change": _change,
    "medical": _medical,
    "classification": _classification,
    "detection": _detection,
}
