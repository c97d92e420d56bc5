"""Cross-entropy on labels and on pseudo-labels, as terms for the training step. Nothing here waits for the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...storage.masks import IGNORE
from ..methods.method import Step, Term
from .bands import probabilities
from .cross_entropy import cross_entropy, pixel_losses
from .views import channels_first, cutmix, strong_view


class PseudoLabels(NamedTuple):
    target: Tensor  # (B, S, S) the teacher's class where it is sure, else 255
    valid: Tensor  # (B, S, S) false on padding


def ohem_weights(losses: Tensor, valid: Tensor, threshold: float, min_kept: int) -> Tensor:
    """For each row of (G, N) pixel losses, the weights of a mean over its hard pixels, and over at least `min_kept`."""
    nth_hardest = (losses * valid).topk(min(min_kept, losses.shape[1]), sorted=False).values.amin(1, keepdim=True)
    kept = valid & (losses >= nth_hardest.clamp(max=-math.log(threshold)))
    return kept / kept.sum(1, keepdim=True).clamp(min=1)


def labeled_term(step: Step, weight: float) -> Term:
    """L_x: the mean over the labelled pixels. Under OHEM each group's mean weighs as much as its labelled pixels."""
    config, images, masks = step.config, channels_first(step.batch.labeled["image"]), step.batch.labeled["mask"]
    valid = masks != IGNORE

    def total(student: nn.Module, rows: slice) -> Tensor:
        logits, weights = student(images[rows]), valid[rows]
        if config.ohem:
            groups = len(weights) // config.group
            losses, is_valid = (x.reshape(groups, -1) for x in (pixel_losses(logits, masks[rows]), weights))
            means = ohem_weights(losses, is_valid, config.ohem_threshold, config.ohem_min_kept)
            weights = (means * is_valid.sum(1, keepdim=True)).view(weights.shape)
        return cross_entropy(logits, masks[rows], weights, step.compiled)

    return Term("labeled", weight, valid.sum(), len(images), total, together=config.group if config.ohem else 1)


@torch.no_grad()
def pseudo_labels(step: Step) -> PseudoLabels:
    """The teacher's labels for the weak view, before any mixing."""
    images, valid = channels_first(step.batch.unlabeled["image"]), step.batch.unlabeled["mask"] != IGNORE
    confidence, label = valid.float(), torch.empty_like(valid, dtype=torch.uint8)
    for start in range(0, len(images), step.micro_batch):
        some = slice(start, start + step.micro_batch)
        for rows, band in probabilities(step.teacher(images[some]), images.shape[2:]):
            confidence[some, rows], label[some, rows] = band.max(1)
    kept = valid & (confidence >= step.config.threshold)
    step.record("kept", kept.sum(), valid.sum())
    step.record("confidence", (confidence * valid).sum(), valid.sum())
    return PseudoLabels(torch.where(kept, label, IGNORE), valid)


def strong_term(name: str, step: Step, guess: PseudoLabels, weight: float, scale: Tensor | None = None) -> Term:
    """L_k on a fresh strong view. Its divisor counts the pixels that are not padding, sure or not."""
    group = step.config.group
    images, boxes = strong_view(channels_first(step.batch.unlabeled["image"]), step.batch.rngs, group)
    target, valid = cutmix(guess.target, boxes, group), cutmix(guess.valid, boxes, group)

    def total(student: nn.Module, rows: slice) -> Tensor:
        logits = student(images[rows], None if scale is None else scale[rows])
        return cross_entropy(logits, target[rows], target[rows] != IGNORE, step.compiled)

    return Term(name, weight, valid.sum(), len(images), total)
