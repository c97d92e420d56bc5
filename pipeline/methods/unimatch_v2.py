"""UniMatch V2 (Yang, Zhao and Zhao, arXiv 2410.10777): L = (L_x + (L_1 + L_2) / 2) / 2.

The teacher labels the weak view. The student learns those labels from two strong views, each of which sees the
half of the encoder's channels that the other does not.
"""

from collections.abc import Sequence

import numpy as np

from ...models.catalog import ENCODERS
from ..segmentation.losses import labeled_term, strong_term
from ..segmentation.pseudo_labels import pseudo_labels
from .method import Step, Term


def losses(step: Step) -> list[Term]:
    guess = pseudo_labels(step)
    width = ENCODERS[step.config.encoder].width
    scale = step.worker.upload(list(complementary_dropout(step.batch.rngs, width, step.config.group)))
    return [
        labeled_term(step, weight=1 / 2),
        strong_term("strong_1", step, guess, weight=1 / 4, scale=scale),
        strong_term("strong_2", step, guess, weight=1 / 4, scale=2 - scale),
    ]


def complementary_dropout(rngs: Sequence[np.random.Generator], channels: int, group: int) -> np.ndarray:
    """(B, D) the first view's channel factors: 0 or 2, or all 1 for the half of each group that is exempt."""
    scale = np.stack([2 * rng.integers(2, size=channels) for rng in rngs]).astype(np.float32)
    for first in range(0, len(rngs), group):
        scale[first + rngs[first].permutation(group)[: group // 2]] = 1
    return scale
