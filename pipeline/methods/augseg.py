"""AugSeg (Zhao et al., arXiv 2212.04976): L = L_x + L_u.

The student sees one strong view: a few random intensity operations, and a box from another image. Into that other
image, the less sure the teacher is of it, the more often a box of a labelled one has been pasted first.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..colours import intensity_view
from ..segmentation.losses import labeled_term, pixel_term
from ..segmentation.pseudo_labels import Guess, teacher_guess, thresholded
from ..segmentation.views import Box
from ..views import channels_first
from .method import Step, Term


def losses(step: Step) -> list[Term]:
    config, batch, rngs = step.config, step.batch, step.batch.rngs
    guess = teacher_guess(step, with_entropy=True)
    target = thresholded(step, guess).target
    weak = channels_first(batch.unlabeled["image"])
    images = torch.stack([intensity_view(image, rng) for image, rng in zip(weak, rngs, strict=True)])

    partners, small, large = [], [], []
    for first in range(0, len(rngs), config.group):
        rng = rngs[first]
        partners += (first + rng.permutation(config.group)).tolist()
        for boxes, share in ((small, rng.beta(8, 2)), (large, rng.beta(4, 4))):
            centres = rng.integers(config.crop // 8, config.crop, (config.group, 2)).tolist()
            boxes += [centred_box(config.crop, share, centre) for centre in centres]
    injects = step.worker.upload([np.array(rng.random()) for rng in rngs]) > sureness(guess, len(step.log_prior))
    each = int(config.labeled_ratio)
    images = mixed(images, channels_first(batch.labeled["image"])[::each], injects, partners, small, large)
    target = mixed(target, batch.labeled["mask"][::each], injects, partners, small, large)
    every_pixel = torch.ones_like(target, dtype=torch.bool)
    return [labeled_term(step, 1), pixel_term("strong_1", step, images, target, every_pixel, step.unlabeled_weight)]


def sureness(guess: Guess, classes: int) -> Tensor:
    """ρ (B,): the mean of the confidence times one less the normalised entropy."""
    values = guess.confidence * (1 - guess.entropy / math.log(classes))
    return (values * guess.valid).sum((1, 2)) / guess.valid.sum((1, 2)).clamp(min=1)


def centred_box(side: int, share: float, centre: Sequence[int]) -> Box:
    half = int(side * math.sqrt(1 - share)) // 2
    rows, columns = (slice(max(0, middle - half), min(side, middle + half)) for middle in centre)
    return rows, columns


def mixed(
    unlabeled: Tensor, labeled: Tensor, injects: Tensor, partners: list[int], small: list[Box], large: list[Box]
) -> Tensor:
    """Both stages, on images or on their targets. The second starts again from the unlabelled ones."""
    injected, result = unlabeled.clone(), unlabeled.clone()
    for slot, (partner, box) in enumerate(zip(partners, small, strict=True)):
        injected[slot, ..., *box] = torch.where(injects[slot], labeled[partner, ..., *box], unlabeled[slot, ..., *box])
    for slot, (partner, box) in enumerate(zip(partners, large, strict=True)):
        result[slot, ..., *box] = injected[partner, ..., *box]
    return result
