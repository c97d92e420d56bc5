"""PseCo (Li et al., arXiv 2203.16317): L = L_sup + β · r(t) · (L_view1 + L_view2).

The teacher's boxes on the weak view are the targets on a strong one. Its own opinion of each proposal decides which
are positive. A box counts for more the better the student's positives agree on it. View 2 is view 1 at half the
size, on the pyramid's next finer levels, with the very same targets.
"""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

from ...models.detector import decoded
from ..detection.losses import Rois, Truth, anchor_targets, detector_loss, labeled_term, matched, sample_rois
from ..detection.pseudo_boxes import Opinion, teacher_opinions
from ..detection.views import moved, strong_view
from ..views import channels_first
from .method import Loss, Step, Term

LEAST_CANDIDATE_IOU = 0.4
COUNTED_CANDIDATES = 12


def losses(step: Step) -> list[Term]:
    config, rngs = step.config, step.batch.rngs
    images, maps = strong_view(channels_first(step.batch.unlabeled["image"]), rngs, config.rescale, config.mirror)
    truths, rois = [], []
    for opinion, matrix, rng in zip(teacher_opinions(step), maps, rngs, strict=True):
        truths.append(truth := opinion.truth.moved(matrix, config.crop))
        proposals = moved(opinion.proposals, matrix, config.crop)
        if config.guided_assignment:
            owners = guided(opinion._replace(refined=moved(opinion.refined, matrix, config.crop)), truth)
        else:
            owners = matched(proposals, truth)
        whole = box_area(proposals) > 0
        rois.append(sample_rois(proposals[whole], owners[whole], truth, config.rois, rng))

    def total(student: Any, rows: slice) -> Tensor:
        own, pyramid = rois[rows], student.pyramid(images[rows])[0]
        proposing, outputs = student.propose(pyramid), student.classify(pyramid, [each.boxes for each in own])
        anchors = [anchor_targets(proposing.anchors, *each) for each in zip(truths[rows], rngs[rows], strict=True)]
        weights = votes(outputs[1], own, truths[rows], config.group) if config.voting else None
        first = detector_loss(proposing, anchors, outputs, own, weights)
        if not config.multi_scale:
            return torch.stack([first, first * 0])
        pyramid = student.pyramid(images[rows, :, ::2, ::2], is_halved=True)[0]
        outputs = student.classify(pyramid, [each.boxes for each in own])
        return torch.stack([first, detector_loss(student.propose(pyramid), anchors, outputs, own, weights)])

    views = [Loss(name, step.unlabeled_weight, images.new_full((), len(images))) for name in ("view_1", "view_2")]
    return [labeled_term(step, 1), Term(views, len(images), total, together=config.group)]


def guided(opinion: Opinion, truth: Truth) -> Tensor:
    """For each proposal, the pseudo-box that it is a positive of, or -1."""
    if not len(truth.boxes) or not len(opinion.refined):
        return torch.full_like(opinion.refined[:, 0], -1, dtype=torch.long)
    overlap, owner = box_iou(opinion.refined, truth.boxes).nan_to_num().max(1)
    return best_candidates(overlap, opinion.scores.gather(1, truth.classes[owner, None])[:, 0], owner, len(truth.boxes))


def best_candidates(overlap: Tensor, score: Tensor, owner: Tensor, boxes: int) -> Tensor:
    """How many positives a box gets comes from the overlaps, and which they are from the quality."""
    is_candidate = (owner == torch.arange(boxes, device=owner.device)[:, None]) & (overlap >= LEAST_CANDIDATE_IOU)
    counts = (overlap * is_candidate).topk(min(COUNTED_CANDIDATES, len(owner))).values.sum(1).long().clamp(min=1)
    quality = torch.where(is_candidate, (score * overlap).sqrt(), -1)
    ranks = quality.argsort(dim=1, descending=True, stable=True).argsort(1)
    return torch.where((is_candidate & (ranks < counts[:, None])).any(0), owner, -1)


@torch.no_grad()
def votes(offsets: Tensor, rois: list[Rois], truths: list[Truth], group: int) -> list[Tensor]:
    """For each image, the weights of its positives' box losses."""
    agreements = []
    for own, truth, rows in zip(rois, truths, offsets.split([len(own.boxes) for own in rois]), strict=True):
        positives = torch.arange(len(own.owners), device=rows.device)
        guesses = decoded(rows[positives, own.classes][:, None], own.boxes[positives])[:, 0]
        agreements.append(agreement(guesses, own.owners, truth.boxes))
    return [own for start in range(0, len(rois), group) for own in vote_weights(agreements[start : start + group])]


def agreement(guesses: Tensor, owners: Tensor, boxes: Tensor) -> Tensor:
    """For each positive, σ: the mean IoU of its pseudo-box with the guesses of all that box's positives."""
    overlap = box_iou(guesses, boxes).gather(1, owners[:, None])[:, 0]
    return overlap.new_zeros(len(boxes)).scatter_reduce_(0, owners, overlap, "mean", include_self=False)[owners]


def vote_weights(agreements: list[Tensor]) -> list[Tensor]:
    """σ², rescaled to the sum of σ."""
    every = torch.cat(agreements)
    return [own.square() * (every.sum() / every.square().sum()).nan_to_num(0) for own in agreements]
