"""The terms of classification."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.network import rescaled
from ..methods.method import Loss, Step, Term
from ..sampling import Purpose
from ..steering import record_labels
from ..views import channels_first
from .views import strong_view

WINDOW = 128  # steps over which distribution alignment averages the predictions

Guess = tuple[Tensor, Tensor]  # (B,) classes, and which of them are kept


def teacher_logits(teacher: Any, images: Tensor, micro_batch: int) -> Tensor:
    return torch.cat([teacher(rescaled(some, 1, teacher.patch)) for some in images.split(micro_batch)]).float()


def aligned(shares: Tensor, usual: Tensor, prior: Tensor) -> Tensor:
    return F.normalize(shares * prior / usual.clamp(min=1e-6), p=1)


@torch.no_grad()
def pseudo_labels(step: Step) -> Guess:
    """The threshold applies after the alignment."""
    config = step.config
    shares = teacher_logits(step.teacher, channels_first(step.batch.unlabeled["image"]), step.micro_batch).softmax(1)
    if config.align:
        prior = step.log_prior.exp()
        recent = step.memory.setdefault("recent", prior.repeat(WINDOW, 1))  # so that it starts by changing nothing
        recent[step.number % WINDOW] = step.worker.total(shares.sum(0)) / config.batch
        shares = aligned(shares, recent.mean(0), prior)
    confidence, label = shares.max(1)
    return _kept(step, label, confidence)


def labeled_term(step: Step, weight: float) -> Term:
    images, label = channels_first(step.batch.labeled["image"]), step.batch.labeled["label"]
    every = torch.ones_like(label, dtype=torch.bool)
    offsets = step.config.balance * step.log_prior
    term = _term("labeled", step, images, (label, every), weight * step.labeled_weight, None, offsets)
    return term._replace(stream=Purpose.LABELED)


def strong_term(name: str, step: Step, guess: Guess, weight: float, scale: Tensor | None = None) -> Term:
    weak = channels_first(step.batch.unlabeled["image"])
    images = torch.stack([strong_view(image, rng) for image, rng in zip(weak, step.batch.rngs, strict=True)])
    return _term(name, step, images, guess, weight, scale)


def weak_term(name: str, step: Step, guess: Guess, weight: float, scale: Tensor) -> Term:
    return _term(name, step, channels_first(step.batch.unlabeled["image"]), guess, weight, scale)


def stored_term(name: str, step: Step, weight: float) -> Term:
    view = step.batch.unlabeled
    return strong_term(name, step, _kept(step, view["label"], view["confidence"]), weight)


def _kept(step: Step, label: Tensor, confidence: Tensor) -> Guess:
    kept = confidence >= step.config.threshold
    record_labels(step, *(own[:, None] for own in (label, confidence, kept, torch.ones_like(kept))))
    return label, kept


def _term(
    name: str, step: Step, images: Tensor, guess: Guess, weight: float, scale: Tensor | None, offsets: Any = 0
) -> Term:
    """The divisor counts all images, kept or not."""
    label, kept = guess

    def total(student: Any, rows: slice) -> Tensor:
        logits = student(images[rows], **step.dropout(scale, rows)).float() + offsets
        return (F.cross_entropy(logits, label[rows], reduction="none") * kept[rows]).sum()

    return Term([Loss(name, weight, label.new_full((), len(label)))], len(label), total)
