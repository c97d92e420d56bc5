"""Cross-entropy on labels and on pseudo-labels, as terms for the training step. Nothing here waits for the device."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...storage.masks import IGNORE
from ..methods.method import Step, Term
from .bands import Band, bands, probabilities
from .views import channels_first, cutmix, strong_view


class PseudoLabels(NamedTuple):
    target: Tensor  # (B, S, S) the teacher's class where it is sure, else 255
    valid: Tensor  # (B, S, S) false on padding


def _band_losses(band: Band, source_rows: Tensor, target: Tensor) -> Tensor:
    logits = band.of(source_rows).flatten(0, 2)
    return F.cross_entropy(logits, target.flatten().long(), ignore_index=IGNORE, reduction="none").view(target.shape)


class _Banded(torch.autograd.Function):
    """The resize and the loss in one. The gradient's pass makes each band again, so no full-size logits are kept."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, losses: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(logits, target)
        ctx.losses = losses
        pieces = [
            losses(band, logits[:, :, band.source], target[:, band.rows]) for band in bands(logits, target.shape[1:])
        ]
        return torch.cat(pieces, dim=1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, target = ctx.saved_tensors
        total = torch.zeros_like(logits, dtype=torch.float32)
        for band in bands(logits, target.shape[1:]):
            with torch.enable_grad():
                source = logits[:, :, band.source].detach().float().requires_grad_()
                losses = ctx.losses(band, source, target[:, band.rows])
            total[:, :, band.source] += torch.autograd.grad(losses, source, gradients[0][:, band.rows])[0]
        return total.to(logits.dtype), None, None


@cache
def _compiled_band_losses() -> Callable[..., Tensor]:
    return torch.compile(_band_losses, dynamic=False)


def pixel_losses(logits: Tensor, target: Tensor, compiled: bool = False) -> Tensor:
    """(B, S, S) cross-entropy at the target's size; zero where the target is 255."""
    is_one_band = next(bands(logits, target.shape[1:])).blend is None  # each shape of band would be compiled anew
    return cast(
        Tensor, _Banded.apply(logits, target, _compiled_band_losses() if compiled and is_one_band else _band_losses)
    )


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
        losses = pixel_losses(student(images[rows]), masks[rows], step.compiled)
        if not config.ohem:
            return losses.sum()
        losses, is_valid = (x.reshape(len(x) // config.group, -1) for x in (losses, valid[rows]))
        return (ohem_means(losses, is_valid, config.ohem_threshold, config.ohem_min_kept) * is_valid.sum(1)).sum()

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
        return pixel_losses(
            student(images[rows], None if scale is None else scale[rows]), target[rows], step.compiled
        ).sum()

    return Term(name, weight, valid.sum(), len(images), total)
