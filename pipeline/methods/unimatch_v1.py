"""UniMatch (Yang et al., arXiv 2208.09910): L = (L_x + L_1 / 4 + L_2 / 4 + L_fp / 2) / 2.

The student labels the weak view. It learns those labels from two strong views, and from the weak view itself with
half of the encoder's channels dropped, anew for each image and map.
"""

import numpy as np

from .method import Step, Term


def losses(step: Step) -> list[Term]:
    task, weight, widths = step.task, step.unlabeled_weight, step.dropout_widths
    guess = task.pseudo_labels(step)
    shape = (len(widths), max(widths))
    scale = step.worker.upload([2 * rng.integers(2, size=shape).astype(np.float32) for rng in step.batch.rngs])
    return [
        task.labeled_term(step, 1 / 2),
        task.strong_term("strong_1", step, guess, weight / 8),
        task.strong_term("strong_2", step, guess, weight / 8),
        task.weak_term("perturbed", step, guess, weight / 4, scale),
    ]
