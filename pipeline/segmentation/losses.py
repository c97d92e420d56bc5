"""Cross-entropy on labels and on pseudo-labels, as terms for the training step. Nothing here waits for the device."""

import math

from torch import Tensor, nn

from ...storage.masks import IGNORE
from ..methods.method import Step, Term
from .cross_entropy import cross_entropy, pixel_losses
from .pseudo_labels import PseudoLabels
from .views import channels_first, cutmix, cutout_view, strong_view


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
        if config.balance:  # the prior explains part of the labels, so the network learns to favour rare classes
            logits = logits + (config.balance * step.log_prior[:, None, None]).to(logits.dtype)
        if config.ohem:
            groups = len(weights) // config.group
            losses, is_valid = (x.reshape(groups, -1) for x in (pixel_losses(logits, masks[rows]), weights))
            means = ohem_weights(losses, is_valid, config.ohem_threshold, config.ohem_min_kept)
            weights = (means * is_valid.sum(1, keepdim=True)).view(weights.shape)
        return cross_entropy(logits, masks[rows], weights, step.compiled)

    if config.uses_pool(step.number):  # so that a labelled crop weighs as much as it does in an even batch
        weight *= config.labeled_ratio
    return Term("labeled", weight, valid.sum(), len(images), total, together=config.group if config.ohem else 1)


def strong_term(name: str, step: Step, guess: PseudoLabels, weight: float, scale: Tensor | None = None) -> Term:
    """L_k on a fresh strong view. Its divisor counts the pixels that are not padding, sure or not."""
    group = step.config.group
    images, boxes = strong_view(channels_first(step.batch.unlabeled["image"]), step.batch.rngs, group)
    target, valid = cutmix(guess.target, boxes, group), cutmix(guess.valid, boxes, group)

    def total(student: nn.Module, rows: slice) -> Tensor:
        logits = student(images[rows], None if scale is None else scale[rows])
        return cross_entropy(logits, target[rows], target[rows] != IGNORE, step.compiled)

    return Term(name, weight, valid.sum(), len(images), total)


def cutout_term(name: str, step: Step, guess: PseudoLabels, weight: float) -> Term:
    """The mean over the pixels that are kept and not cut out."""
    images, target = cutout_view(channels_first(step.batch.unlabeled["image"]), guess.target, step.batch.rngs)
    kept = target != IGNORE

    def total(student: nn.Module, rows: slice) -> Tensor:
        return cross_entropy(student(images[rows]), target[rows], kept[rows], step.compiled)

    return Term(name, weight, kept.sum(), len(images), total)
