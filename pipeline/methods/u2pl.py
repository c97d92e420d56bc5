"""U2PL (Wang et al., arXiv 2203.03884), as the paper defines it: L = L_s + L_u + λ_c · L_c.

The teacher's entropy splits the pool's pixels. The reliable ones are learnt. An unreliable one still says which
classes it is not, and joins those classes' queues of negatives for a contrastive loss.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...storage.targets import IGNORE
from ..queues import ClassQueues
from ..sampling import Purpose
from ..segmentation.bands import probabilities
from ..segmentation.cross_entropy import cross_entropy
from ..segmentation.losses import labeled_loss
from ..segmentation.pseudo_labels import entropy_of, record_pixels, teacher_guess
from ..segmentation.views import Box, cutmix
from ..views import channels_first
from .method import Loss, Step, Term

FIRST_UNRELIABLE = 0.2  # α at the start, from which it falls to 0
LEAST_ANCHOR_PROBABILITY = 0.3
NEAR_RANKS, LAST_RANK = 3, 20
TEMPERATURE = 0.5
STRIDE = 4  # of the representation
OFFERED = 256  # pixels that each image offers to the queues


class Seen(NamedTuple):
    """What the teacher makes of a stream, on the representation's grid."""

    anchor_class: Tensor  # (B, P) with K where a pixel is no candidate
    present: Tensor  # (K,) pixels of each class that are labelled or sure
    sums: Tensor  # (K, 257) the candidates' features before their projection, and their count
    negatives: Tensor  # (B, OFFERED, 256 + K) features, and for each class whether it is a negative


def losses(step: Step) -> list[Term]:
    config, batch, group = step.config, step.batch, step.config.group
    guess = teacher_guess(step)
    boxes = [box for rng in batch.rngs[::group] for box in half_boxes(config.crop, group, rng)]
    weak = channels_first(batch.unlabeled["image"])
    images, label, valid = (cutmix(maps, boxes, group) for maps in (weak, guess.label, guess.valid))
    labeled_images, masks = channels_first(batch.labeled["image"]), batch.labeled["mask"]

    alpha, reliable = FIRST_UNRELIABLE * (1 - step.number / config.steps), torch.empty_like(valid)
    seen = [
        _look(step, labeled_images, masks, batch.labeled_rngs, None),
        _look(step, images, torch.where(valid, label, IGNORE), batch.rngs, (alpha, reliable)),
    ]
    record_pixels(step, label, cutmix(guess.confidence, boxes, group), reliable, valid)
    weights = adaptive_weights(reliable, valid, group)
    contrast = Contrast(step, seen)
    supervised, supervised_total, together = labeled_loss(step, 1)

    def stream(number: int, own: Tensor, total: Any) -> Any:
        def both(student: Any, rows: slice) -> Tensor:
            logits, features = student.decode(student.taps(own[rows]))
            return torch.stack([total(logits, rows), contrast.total(student, features, number, rows)])

        return both

    def reliable_total(logits: Tensor, rows: slice) -> Tensor:
        return cross_entropy(logits, label[rows], weights[rows], step.compiled)

    unsupervised = Loss("reliable", step.unlabeled_weight, valid.sum())
    return [
        Term(
            [supervised, contrast.loss],
            len(masks),
            stream(0, labeled_images, supervised_total),
            together,
            Purpose.LABELED,
        ),
        Term([unsupervised, contrast.loss], len(images), stream(1, images, reliable_total)),
    ]


def half_boxes(side: int, count: int, rng: np.random.Generator) -> list[Box | None]:
    """For all of a group or for none: boxes of half the crop's area."""
    if rng.random() >= 0.5:
        return [None] * count
    boxes = []
    for width in rng.integers(side // 2 + 1, side, count).tolist():
        height = round(side * side / (2 * width))
        top, left = (int(rng.integers(side - own + 1)) for own in (height, width))
        boxes.append((slice(top, top + height), slice(left, left + width)))
    return boxes


def partition(entropy: Tensor, valid: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """One group's pixels of low entropy, and its reliable ones. Those of high entropy are all the others."""
    ordered, last = torch.where(valid, entropy, torch.inf).flatten().sort().values, (valid.sum() - 1).clamp(min=0)
    places = torch.stack([alpha * last, (1 - alpha) * last])
    low, high = torch.lerp(ordered[places.floor().long()], ordered[places.ceil().long()], places.frac())
    return valid & (entropy <= low), valid & (entropy < high)


def adaptive_weights(reliable: Tensor, valid: Tensor, group: int) -> Tensor:
    """Over the N pixels of a group, these give the mean over its R reliable ones, scaled up by N / R."""
    every, kept = (own.unflatten(0, (-1, group)).sum((1, 2, 3)).repeat_interleave(group) for own in (valid, reliable))
    return reliable * (every / kept.clamp(min=1)).square()[:, None, None]


def negative_for(shares: Tensor, truth: Tensor | None) -> Tensor:
    """(..., K) a labelled pixel is a negative for the likely wrong classes, and an unsure one for unlikely classes."""
    ranks, classes = shares.argsort(dim=-1, descending=True, stable=True).argsort(-1), shares.shape[-1]
    if truth is None:
        return (ranks >= (NEAR_RANKS if classes > NEAR_RANKS else 1)) & (ranks < LAST_RANK)
    return (ranks < NEAR_RANKS) & (truth[..., None] != torch.arange(classes, device=truth.device))


@torch.no_grad()
def _look(
    step: Step, images: Tensor, labels: Tensor, rngs: list[np.random.Generator], split: tuple[float, Tensor] | None
) -> Seen:
    """The teacher's second pass, a group at a time. For the pool, `split` is α and where the reliable pixels go."""
    teacher, config, classes, parts = step.average, step.config, len(step.log_prior), []
    side, chances = _side(step), step.worker.upload([rng.random(OFFERED, np.float32) for rng in rngs])
    at_once = config.group * max(1, step.micro_batch // config.group)
    for start in range(0, len(images), at_once):
        rows = slice(start, start + at_once)
        logits, features = teacher.decode(teacher.taps(images[rows]))
        sure = unsure = labels[rows] != IGNORE
        if split:
            entropy = torch.cat([entropy_of(band) for _, band in probabilities(logits, labels.shape[1:])], 1)
            groups = zip(entropy.split(config.group), sure.split(config.group), strict=True)
            low, split[1][rows] = map(torch.cat, zip(*(partition(*own, split[0]) for own in groups), strict=True))
            sure, unsure = split[1][rows] if config.anchor_pool == "reliable" else low, sure & ~split[1][rows]
        ids, sure, unsure = (_on_grid(own, side) for own in (labels[rows], sure, unsure))
        shares = torch.cat([band for _, band in probabilities(logits, (side, side))], 2).flatten(2).mT
        features, ids = teacher.represent(features, side).float(), torch.where(sure > 0, ids, classes)
        is_likely = shares.gather(2, ids.clamp(max=classes - 1)[..., None])[..., 0] > LEAST_ANCHOR_PROBABILITY
        anchor_class = torch.where(is_likely, ids, classes)
        sums = features.new_zeros(classes + 1, features.shape[2] + 1)
        sums.index_add_(0, anchor_class.flatten(), F.pad(features, (0, 1), value=1).flatten(0, 1))
        present = sums.new_zeros(classes + 1).scatter_(0, ids.flatten(), 1)
        offered = _drawn(unsure.float(), chances[rows])
        flags = negative_for(_at(shares, offered), None if split else ids.gather(1, offered))
        own = F.normalize(teacher.represent.project(_at(features, offered)).float(), dim=2)
        negatives = torch.cat([own, flags * unsure.gather(1, offered)[..., None]], 2)
        parts.append((anchor_class, present[None, :-1], sums[None, :-1], negatives))
    anchor_class, present, sums, negatives = map(torch.cat, zip(*parts, strict=True))
    return Seen(anchor_class, present.sum(0), sums.sum(0), negatives)


class Contrast:
    """L_c. Each image draws its own anchors, weighted so that the expected sum is the paper's sum of class means."""

    @torch.no_grad()
    def __init__(self, step: Step, seen: list[Seen]) -> None:
        config, worker, classes = step.config, step.worker, len(step.log_prior)
        totals = worker.total(sum(torch.column_stack([own.sums, own.present]) for own in seen))  # type: ignore
        counts, present = totals[:, -2], (totals[:, -1] > 0).sum()
        self._positives = step.average.represent.project(totals[:, :-2] / counts.clamp(min=1)[:, None]).float()
        self._queues, self._side = ClassQueues(step.memory, classes, config.queue, worker.device), _side(step)
        slots = zip(seen, step.batch.slots, strict=True)
        offered = torch.cat([worker.joined(own.negatives, place.own, place.total) for own, place in slots]).flatten(
            0, 1
        )
        self._queues.push(offered[:, :-classes], offered[:, -classes:] > 0)

        worth = F.pad((self._queues.lengths > 0) * (present > 1) / counts.clamp(min=1), (0, 1))  # of one candidate
        self._anchors = []
        for own, rngs in zip(seen, (step.batch.labeled_rngs, step.batch.rngs), strict=True):
            chances = worker.upload([rng.random((config.anchors, 1 + config.negatives), np.float32) for rng in rngs])
            places = _drawn(worth[own.anchor_class], chances[..., 0])
            ids = own.anchor_class.gather(1, places).clamp(max=classes - 1)
            self._anchors.append((places, ids, chances[..., 1:], worth[own.anchor_class].sum(1)))
        self.loss = Loss("contrast", config.contrast_weight, present / worker.count)

    def total(self, student: Any, features: Tensor, stream: int, rows: slice) -> Tensor:
        places, ids, chances, worth = (own[rows] for own in self._anchors[stream])
        anchors = student.represent.project(_at(student.represent(features, self._side), places))
        return (info_nce(anchors, self._positives[ids], self._queues.draw(ids, chances)).mean(1) * worth).sum()


def info_nce(anchors: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """(..., D) each, against (..., n, D) of unit length."""
    with torch.autocast(anchors.device.type, enabled=False):
        anchors = F.normalize(anchors.float(), dim=-1)
        near = (anchors * F.normalize(positives, dim=-1)).sum(-1, keepdim=True)
        far = (anchors[..., None, :] @ negatives.float().mT)[..., 0, :]
        return -(torch.cat([near, far], -1) / TEMPERATURE).log_softmax(-1)[..., 0]


def _side(step: Step) -> int:
    return -(-step.config.crop // STRIDE)


def _on_grid(maps: Tensor, side: int) -> Tensor:
    """(B, S, S) to (B, side²) by the nearest pixel."""
    places = torch.linspace(0, maps.shape[1] - 1, side, device=maps.device).round().long()
    return maps[:, places[:, None], places].flatten(1).long()


def _drawn(weights: Tensor, chances: Tensor) -> Tensor:
    """For each row of (B, P), places in proportion to the weights, from (B, N) uniform numbers."""
    ends = weights.double().cumsum(1)
    return torch.searchsorted(ends, chances * ends[:, -1:], right=True).clamp(max=weights.shape[1] - 1)


def _at(values: Tensor, places: Tensor) -> Tensor:
    return values.gather(1, places[..., None].expand(-1, -1, values.shape[2]))
