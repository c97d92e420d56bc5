"""Where a step's pseudo-labels come from, a teacher or the pool, and keeping their class shares from drifting."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...storage.masks import IGNORE
from ...storage.statistics import BINS
from ..methods.method import Step
from .bands import probabilities
from .views import channels_first, rescaled

STRIDE = 4  # between the pixels that class shares are counted on
FREE_DRIFT = 2.0  # the factor by which a class's share may move before it is steered back
LEAST_SHARE = 0.002  # below which a share is mostly chance


class PseudoLabels(NamedTuple):
    target: Tensor  # (B, S, S) the teacher's class where it is sure, else 255
    valid: Tensor  # (B, S, S) false on padding


@torch.no_grad()
def pseudo_labels(step: Step) -> PseudoLabels:
    """The teacher's labels for the weak view, before any mixing."""
    config, images = step.config, channels_first(step.batch.unlabeled["image"])
    valid = step.batch.unlabeled["mask"] != IGNORE
    confidence, label = valid.float(), torch.empty_like(valid, dtype=torch.uint8)
    offsets = _steering(step)
    for some, rows, band in teacher_bands(step.teacher, images, config.teacher_scale, step.micro_batch, offsets):
        confidence[some, rows], label[some, rows] = band.max(1)
    kept = valid & (confidence >= config.threshold)
    _record(step, label, confidence, kept, valid)
    return PseudoLabels(torch.where(kept, label, IGNORE), valid)


def stored_labels(step: Step) -> PseudoLabels:
    """Those that `label` wrote."""
    view = step.batch.unlabeled
    valid = view["mask"] != IGNORE
    percent = view.get("confidence", torch.full_like(view["mask"], BINS - 1))
    kept = valid & (percent >= math.ceil(step.config.threshold * BINS - 1e-6))
    _record(step, view["mask"], (percent + 0.5) / BINS, kept, valid)
    return PseudoLabels(torch.where(kept, view["mask"], IGNORE), valid)


def teacher_bands(
    teacher: nn.Module, images: Tensor, scale: float, micro_batch: int, offsets: Tensor | None = None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Images, rows, and the probabilities there. On an enlarged image a teacher sees finer things than its student."""
    each = max(1, int(micro_batch / scale**2))
    for start in range(0, len(images), each):
        some = slice(start, start + each)
        logits = teacher(images[some] if scale == 1 else rescaled(images[some], scale))
        for rows, band in probabilities(logits if offsets is None else logits + offsets, images.shape[2:]):
            yield some, rows, band


def _steering(step: Step) -> Tensor | None:
    """(K, 1, 1) what to add to the teacher's logits, to pull the recent class shares back towards the first."""
    if "shares" not in step.memory:
        return None
    first, recent = (step.memory["shares"] + LEAST_SHARE).log()
    return F.softshrink(first - recent, math.log(FREE_DRIFT))[:, None, None]


def _record(step: Step, label: Tensor, confidence: Tensor, kept: Tensor, valid: Tensor) -> None:
    step.record("kept", kept.sum(), valid.sum())
    step.record("confidence", (confidence * valid).sum(), valid.sum())
    config, classes = step.config, len(step.log_prior)
    label, confidence, kept, valid = (x[:, ::STRIDE, ::STRIDE].flatten(1) for x in (label, confidence, kept, valid))
    values = torch.stack([valid, kept, confidence * valid], dim=2)
    index = label.clamp(max=classes - 1).long()[..., None].expand_as(values)
    step.by_class = values.new_zeros(len(values), classes, 3).scatter_add_(1, index, values)
    if config.steer:
        counts = step.worker.total(step.by_class[..., 0].sum(0))
        done, window = step.number - config.burn_in, max(20, config.steps // 8)
        first, recent = step.memory.get("shares", counts.new_zeros(2, classes))
        recent = recent.lerp(counts / counts.sum().clamp(min=1), 1 / min(done + 1, window))
        step.memory["shares"] = torch.stack([recent if done < window else first, recent])
