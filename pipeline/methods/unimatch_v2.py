"""UniMatch V2 (Yang, Zhao and Zhao, arXiv 2410.10777): L = (L_x + (L_1 + L_2) / 2) / 2.

The teacher labels the weak view. The student learns those labels from two strong views, each of which sees the
half of the encoder's channels that the other does not.
"""

from collections.abc import Sequence

import numpy as np

from .method import Step, Term


def losses(step: Step) -> list[Term]:
    task, weight = step.task, step.unlabeled_weight
    guess = task.pseudo_labels(step)
    factors = complementary_dropout(step.batch.rngs, max(step.dropout_widths), step.config.group)
    scale = step.worker.upload(list(factors))[:, None]  # the same for every map
    return [
        task.labeled_term(step, 1 / 2),
        task.strong_term("strong_1", step, guess, weight / 4, scale),
        task.strong_term("strong_2", step, guess, weight / 4, 2 - scale),
    ]


def complementary_dropout(rngs: Sequence[np.random.Generator], channels: int, group: int) -> np.ndarray:
    """(B, D) the first view's channel factors: 0 or 2, or all 1 for the half of each group that is exempt."""
    scale = np.stack([2 * rng.integers(2, size=channels) for rng in rngs]).astype(np.float32)
    for first in range(0, len(rngs), group):
        scale[first + rngs[first].permutation(group)[: group // 2]] = 1
    return scale
