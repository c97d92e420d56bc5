"""Where a step's pseudo-masks come from: a teacher, or the pool."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...models.network import rescaled
from ...storage.statistics import BINS, first_kept
from ...storage.targets import IGNORE
from ..methods.method import Step
from ..steering import record_labels, steering
from ..views import channels_first
from .bands import probabilities

STRIDE = 4  # between the pixels that class shares are counted on


class Guess(NamedTuple):
    """Each is (B, S, S)."""

    label: Tensor
    confidence: Tensor
    entropy: Tensor  # zero unless it was asked for
    valid: Tensor  # false on padding


class PseudoLabels(NamedTuple):
    target: Tensor  # (B, S, S) the teacher's class where it is sure, else 255
    valid: Tensor


def pseudo_labels(step: Step) -> PseudoLabels:
    return thresholded(step, teacher_guess(step))


@torch.no_grad()
def teacher_guess(step: Step, with_entropy: bool = False) -> Guess:
    """For the weak view, before any mixing."""
    images, valid = channels_first(step.batch.unlabeled["image"]), step.batch.unlabeled["mask"] != IGNORE
    confidence, label, entropy = (
        valid.float(),
        torch.empty_like(valid, dtype=torch.uint8),
        torch.zeros_like(valid).float(),
    )
    scale, offsets = step.config.teacher_scale, steering(step)
    for some, rows, band in teacher_bands(step.teacher, images, scale, step.micro_batch, offsets):
        confidence[some, rows], label[some, rows] = band.max(1)
        if with_entropy:
            entropy[some, rows] = entropy_of(band)
    return Guess(label, confidence, entropy, valid)


def thresholded(step: Step, guess: Guess) -> PseudoLabels:
    kept = guess.valid & (guess.confidence >= step.config.threshold)
    record_pixels(step, guess.label, guess.confidence, kept, guess.valid)
    return PseudoLabels(torch.where(kept, guess.label, IGNORE), guess.valid)


def stored_labels(step: Step) -> PseudoLabels:
    """Those that `label` wrote."""
    view = step.batch.unlabeled
    valid = view["mask"] != IGNORE
    percent = view.get("confidence", torch.full_like(view["mask"], BINS - 1))
    kept = valid & (percent >= first_kept(step.config.threshold))
    record_pixels(step, view["mask"], (percent + 0.5) / BINS, kept, valid)
    return PseudoLabels(torch.where(kept, view["mask"], IGNORE), valid)


def teacher_bands(
    teacher: Any, images: Tensor, scale: float, micro_batch: int, offsets: Tensor | None = None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Images, rows, and the probabilities there. On an enlarged image a teacher sees finer things than its student."""
    each = max(1, int(micro_batch / scale**2))
    for start in range(0, len(images), each):
        some = slice(start, start + each)
        logits = teacher(rescaled(images[some], scale, teacher.patch))
        logits = logits if offsets is None else logits + offsets[:, None, None]
        for rows, band in probabilities(logits, images.shape[2:]):
            yield some, rows, band


def entropy_of(shares: Tensor) -> Tensor:
    """In nats, over the second axis."""
    return -shares.clamp(min=1e-30).log_().mul_(shares).sum(1)


def record_pixels(step: Step, *maps: Tensor) -> None:
    record_labels(step, *(own[:, ::STRIDE, ::STRIDE].flatten(1) for own in maps))
