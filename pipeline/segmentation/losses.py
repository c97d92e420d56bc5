"""The terms of the tasks that predict a mask. Nothing here waits for the device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...models.dpt import resize
from ...storage.targets import IGNORE
from ..methods.method import Loss, Step, Term
from ..sampling import Purpose
from ..views import channels_first
from .bands import softmax
from .cross_entropy import cross_entropy, pixel_losses
from .pseudo_labels import PseudoLabels, pseudo_labels, stored_labels
from .views import cutmix, cutout_view, strong_view

__all__ = ["labeled_term", "pseudo_labels", "stored_term", "strong_term", "weak_term"]
SMOOTHING = 1e-5


def ohem_weights(losses: Tensor, valid: Tensor, threshold: float, min_kept: int) -> Tensor:
    """For each row of (G, N) pixel losses, the weights of a mean over its hard pixels, and over at least `min_kept`."""
    nth_hardest = (losses * valid).topk(min(min_kept, losses.shape[1]), sorted=False).values.amin(1, keepdim=True)
    kept = valid & (losses >= nth_hardest.clamp(max=-math.log(threshold)))
    return kept / kept.sum(1, keepdim=True).clamp(min=1)


def dice_losses(logits: Tensor, target: Tensor, group: int) -> Tensor:
    """(G,) for each group, over its pixels that are not ignored and over all classes, with squares below the line."""
    shares = softmax(resize(logits.float(), target.shape[1:]).movedim(1, -1)) * (target != IGNORE)[:, None]
    truth = target[:, None] == torch.arange(logits.shape[1], device=target.device)[:, None, None]
    both, guessed, true = (x.sum((2, 3)).unflatten(0, (-1, group)).sum(1) for x in (shares * truth, shares**2, truth))
    return 1 - ((2 * both + SMOOTHING) / (guessed + true + SMOOTHING)).mean(1)


def labeled_loss(step: Step, weight: float) -> tuple[Loss, Callable[[Tensor, slice], Tensor], int]:
    """L_x, its sum from the logits of some rows, and how many rows that needs together.

    It is the mean over the labelled pixels. A group's OHEM mean or Dice loss weighs as much as its labelled pixels.
    """
    config, masks = step.config, step.batch.labeled["mask"]
    valid = masks != IGNORE

    def total(logits: Tensor, rows: slice) -> Tensor:
        weights = valid[rows]
        if config.balance:  # the prior explains part of the labels, so the network learns to favour rare classes
            logits = logits + (config.balance * step.log_prior[:, None, None]).to(logits.dtype)
        if config.ohem:
            groups = len(weights) // config.group
            losses, is_valid = (x.reshape(groups, -1) for x in (pixel_losses(logits, masks[rows]), weights))
            means = ohem_weights(losses, is_valid, config.ohem_threshold, config.ohem_min_kept)
            weights = (means * is_valid.sum(1, keepdim=True)).view(weights.shape)
        loss = cross_entropy(logits, masks[rows], weights, step.compiled)
        return (loss + _weighted_dice(logits, masks[rows], valid[rows], config.group)) / 2 if config.dice else loss

    together = config.group if config.ohem or config.dice else 1
    return Loss("labeled", weight * step.labeled_weight, valid.sum()), total, together


def labeled_term(step: Step, weight: float) -> Term:
    images, (loss, total, together) = channels_first(step.batch.labeled["image"]), labeled_loss(step, weight)
    return Term(
        [loss], len(images), lambda student, rows: total(student(images[rows]), rows), together, Purpose.LABELED
    )


def pixel_term(
    name: str, step: Step, images: Tensor, target: Tensor, counted: Tensor, weight: float, scale: Tensor | None = None
) -> Term:
    """Pseudo-labels on these images, by cross-entropy or else by Dice alone. The divisor is the `counted` pixels."""
    config = step.config

    def total(student: Any, rows: slice) -> Tensor:
        logits = student(images[rows], **step.dropout(scale, rows))
        if config.dice:
            return _weighted_dice(logits, target[rows], counted[rows], config.group)
        return cross_entropy(logits, target[rows], target[rows] != IGNORE, step.compiled)

    return Term([Loss(name, weight, counted.sum())], len(images), total, config.group if config.dice else 1)


def strong_term(name: str, step: Step, guess: PseudoLabels, weight: float, scale: Tensor | None = None) -> Term:
    """On a fresh strong view. Its divisor counts the pixels that are not padding, sure or not."""
    group = step.config.group
    images, boxes = strong_view(channels_first(step.batch.unlabeled["image"]), step.batch.rngs, group)
    target, valid = (cutmix(own, boxes, group) for own in guess)
    return pixel_term(name, step, images, target, valid, weight, scale)


def weak_term(name: str, step: Step, guess: PseudoLabels, weight: float, scale: Tensor) -> Term:
    return pixel_term(name, step, channels_first(step.batch.unlabeled["image"]), *guess, weight, scale)


def stored_term(name: str, step: Step, weight: float) -> Term:
    """The mean over the pixels that are kept and not cut out."""
    weak = channels_first(step.batch.unlabeled["image"])
    images, target = cutout_view(weak, stored_labels(step).target, step.batch.rngs)
    return pixel_term(name, step, images, target, target != IGNORE, weight)


def _weighted_dice(logits: Tensor, target: Tensor, counted: Tensor, group: int) -> Tensor:
    return (dice_losses(logits, target, group) * counted.unflatten(0, (-1, group)).sum((1, 2, 3))).sum()
