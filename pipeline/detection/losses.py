"""Faster R-CNN's four losses, their targets, and the terms on true and stored boxes. Each image weighs the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_area, box_iou, sigmoid_focal_loss

from ...models.detector import BOX_CODER, PROPOSAL_CODER, Proposing, proposals
from ..methods.method import Loss, Step, Term
from ..sampling import Purpose
from ..steering import record_labels
from ..views import channels_first
from .views import LEAST_VISIBLE, moved, recoloured_view, strong_view

ANCHORS, ANCHOR_POSITIVES = 256, 128  # sampled in an image
CLASS_WEIGHT = 10


class Truth(NamedTuple):
    boxes: Tensor  # (N, 4)
    classes: Tensor

    @staticmethod
    def of(rows: Tensor, least: float = 0) -> "Truth":
        """From a view's rows, which are padded with zeros."""
        rows = rows[(rows[:, 5] > 0) & (rows[:, 5] >= least)]
        return Truth(rows[:, :4], rows[:, 4].long())

    def moved(self, matrix: np.ndarray, side: int) -> "Truth":
        whole = moved(self.boxes, matrix, None)
        is_visible = box_area(whole.clamp(0, side)) > LEAST_VISIBLE * box_area(whole)
        return Truth(whole.clamp(0, side)[is_visible], self.classes[is_visible])


class Anchors(NamedTuple):
    """An image's sample of anchors, with the positives first."""

    numbers: Tensor
    deltas: Tensor  # (positives, 4)


class Rois(NamedTuple):
    """An image's sample of proposals, with the positives first. The other fields are for those."""

    boxes: Tensor
    owners: Tensor  # the number of each one's true box
    classes: Tensor
    deltas: Tensor


def anchor_targets(anchors: Tensor, truth: Truth, rng: np.random.Generator) -> Anchors:
    """Positive from an IoU of 0.7, or from 0.3 as a box's best. Negative below 0.3."""
    overlaps = F.pad(box_iou(truth.boxes, anchors), (0, 0, 0, 1))
    overlap, owner = overlaps.max(0)
    is_best = ((overlaps == overlaps.amax(1, keepdim=True)) & (overlaps >= 0.3)).any(0)
    positives, numbers = _sampled((overlap >= 0.7) | is_best, overlap < 0.3, ANCHOR_POSITIVES, ANCHORS, rng)
    return Anchors(numbers, PROPOSAL_CODER.encode_single(truth.boxes[owner[positives]], anchors[positives]))


def matched(boxes: Tensor, truth: Truth) -> Tensor:
    """For each proposal, the true box that it overlaps by half or more, or -1."""
    overlap, owner = F.pad(box_iou(truth.boxes, boxes), (0, 0, 0, 1)).max(0)
    return torch.where(overlap >= 0.5, owner, -1)


def sample_rois(boxes: Tensor, owners: Tensor, truth: Truth, count: int, rng: np.random.Generator) -> Rois:
    positives, numbers = _sampled(owners >= 0, owners < 0, count // 4, count, rng)
    own = owners[positives]
    return Rois(boxes[numbers], own, truth.classes[own], BOX_CODER.encode_single(truth.boxes[own], boxes[positives]))


def class_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """The mean over (N, K), whose first rows are of these classes. There is no logit for the background."""
    targets = torch.zeros_like(logits).scatter_(1, classes[:, None], 1)
    return CLASS_WEIGHT * sigmoid_focal_loss(logits, targets, reduction="sum") / max(1, len(logits))


def detector_loss(
    proposing: Proposing,
    anchors: Sequence[Anchors],
    outputs: tuple[Tensor, Tensor],
    rois: Sequence[Rois],
    weights: Sequence[Tensor] | None = None,
) -> Tensor:
    """The sum over the images. `weights` are for the box losses of their positive RoIs."""
    losses, (logits, offsets) = [], (own.split([len(each.boxes) for each in rois]) for own in outputs)
    for image, ((numbers, deltas), own) in enumerate(zip(anchors, rois, strict=True)):
        objectness = proposing.objectness[image, numbers]
        is_object = (torch.arange(len(numbers), device=numbers.device) < len(deltas)).float()
        rpn = F.binary_cross_entropy_with_logits(objectness, is_object, reduction="sum")
        rpn = rpn + (proposing.deltas[image, numbers[: len(deltas)]] - deltas).abs().sum()
        errors = (offsets[image][torch.arange(len(own.classes), device=numbers.device), own.classes] - own.deltas).abs()
        box = (errors.sum(1) * (1 if weights is None else weights[image])).sum()
        losses.append(
            rpn / max(1, len(numbers)) + class_loss(logits[image], own.classes) + box / max(1, len(own.boxes))
        )
    return torch.stack(losses).sum()


def labeled_term(step: Step, weight: float) -> Term:
    view, rngs = step.batch.labeled, step.batch.labeled_rngs
    images = recoloured_view(channels_first(view["image"]), rngs)
    term = _term("labeled", step, images, list(map(Truth.of, view["boxes"])), rngs, weight * step.labeled_weight)
    return term._replace(stream=Purpose.LABELED)


def stored_term(name: str, step: Step, weight: float) -> Term:
    config, view, rngs = step.config, step.batch.unlabeled, step.batch.rngs
    record_boxes(step, view["boxes"][..., 4], view["boxes"][..., 5])
    images, maps = strong_view(channels_first(view["image"]), rngs, config.rescale, config.mirror)
    truths = [
        Truth.of(rows, config.threshold).moved(own, config.crop) for rows, own in zip(view["boxes"], maps, strict=True)
    ]
    return _term(name, step, images, truths, rngs, weight)


def record_boxes(step: Step, classes: Tensor, scores: Tensor) -> None:
    """(B, N), padded with zeros."""
    record_labels(step, classes, scores, (scores > 0) & (scores >= step.config.threshold), scores > 0)


def _term(
    name: str, step: Step, images: Tensor, truths: list[Truth], rngs: list[np.random.Generator], weight: float
) -> Term:
    config = step.config

    def total(student: Any, rows: slice) -> Tensor:
        pyramid, anchors, rois = student.pyramid(images[rows])[0], [], []
        proposing = student.propose(pyramid)
        found = proposals(proposing, images.shape[2:], 2 * config.proposals, config.proposals)
        for boxes, truth, rng in zip(found, truths[rows], rngs[rows], strict=True):
            boxes = torch.cat([boxes, truth.boxes]) if config.true_proposals else boxes
            anchors.append(anchor_targets(proposing.anchors, truth, rng))
            rois.append(sample_rois(boxes, matched(boxes, truth), truth, config.rois, rng))
        return detector_loss(proposing, anchors, student.classify(pyramid, [own.boxes for own in rois]), rois)

    return Term([Loss(name, weight, step.log_prior.new_full((), len(images)))], len(images), total)


def _sampled(
    is_positive: Tensor, is_negative: Tensor, most_positive: int, count: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """The positives' numbers, and all that were drawn."""

    def some(flags: Tensor, most: int) -> Tensor:
        numbers = flags.nonzero()[:, 0]
        chosen = rng.choice(len(numbers), min(most, len(numbers)), replace=False)
        return numbers[torch.from_numpy(chosen).to(numbers.device)]

    positives = some(is_positive, most_positive)
    return positives, torch.cat([positives, some(is_negative, count - len(positives))])
