"""Cross-entropy on labels and on pseudo-labels, as terms for the training step. Nothing here waits for the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...models.dpt import resize
from ...storage.masks import IGNORE
from ..methods.method import Step, Term
from .views import channels_first, cutmix, strong_view


class PseudoLabels(NamedTuple):
    target: Tensor  # (B, S, S) the teacher's class where it is sure, else 255
    valid: Tensor  # (B, S, S) false on padding


def pixel_losses(logits: Tensor, target: Tensor) -> Tensor:
    """(B, S, S) cross-entropy at the target's size; zero where the target is 255."""
    logits = resize(logits.float().contiguous(), target.shape[-2:])
    return F.cross_entropy(logits, target.long(), ignore_index=IGNORE, reduction="none")


def ohem_means(losses: Tensor, valid: Tensor, threshold: float, min_kept: int) -> Tensor:
    """For each row of (G, N) pixel losses, the mean over its hard pixels, and over at least `min_kept`."""
    nth_hardest = losses.detach().topk(min(min_kept, losses.shape[1]), sorted=False).values.amin(1, keepdim=True)
    kept = valid & (losses >= nth_hardest.clamp(max=-math.log(threshold)))
    return (losses * kept).sum(1) / kept.sum(1).clamp(min=1)


def labeled_term(step: Step, weight: float) -> Term:
    """L_x: the mean over the labelled pixels. Under OHEM each group's mean weighs as much as its labelled pixels."""
    config, images, masks = step.config, channels_first(step.batch.labeled["image"]), step.batch.labeled["mask"]
    valid = masks != IGNORE

    def total(student: nn.Module, rows: slice) -> Tensor:
        losses = pixel_losses(student(images[rows]), masks[rows])
        if not config.ohem:
            return losses.sum()
        losses, is_valid = (x.reshape(len(x) // config.group, -1) for x in (losses, valid[rows]))
        return (ohem_means(losses, is_valid, config.ohem_threshold, config.ohem_min_kept) * is_valid.sum(1)).sum()

    return Term("labeled", weight, valid.sum(), len(images), total, together=config.group if config.ohem else 1)


@torch.no_grad()
def pseudo_labels(step: Step) -> PseudoLabels:
    """The teacher's labels for the weak view, before any mixing."""
    images, valid = channels_first(step.batch.unlabeled["image"]), step.batch.unlabeled["mask"] != IGNORE
    guesses = [
        resize(step.teacher(chunk).float().contiguous(), chunk.shape[-2:]).softmax(1).max(1)
        for chunk in images.split(step.micro_batch)
    ]
    confidence, label = torch.cat([g.values for g in guesses]), torch.cat([g.indices for g in guesses])
    kept = valid & (confidence >= step.config.threshold)
    step.record("kept", kept.sum(), valid.sum())
    step.record("confidence", (confidence * valid).sum(), valid.sum())
    return PseudoLabels(torch.where(kept, label.to(torch.uint8), IGNORE), valid)


def strong_term(name: str, step: Step, guess: PseudoLabels, weight: float, scale: Tensor | None = None) -> Term:
    """L_k on a fresh strong view. Its divisor counts the pixels that are not padding, sure or not."""
    group = step.config.group
    images, boxes = strong_view(channels_first(step.batch.unlabeled["image"]), step.batch.rngs, group)
    target, valid = cutmix(guess.target, boxes, group), cutmix(guess.valid, boxes, group)

    def total(student: nn.Module, rows: slice) -> Tensor:
        return pixel_losses(student(images[rows], None if scale is None else scale[rows]), target[rows]).sum()

    return Term(name, weight, valid.sum(), len(images), total)
