"""The retraining of ST (Yang et al., arXiv 2106.05095): one mean cross-entropy over labels and stored pseudo-labels.

Only the pseudo-labelled images get colour changes and Cutout, which keep the student from copying its teacher.
"""

from ..segmentation.losses import cutout_term, labeled_term
from ..segmentation.pseudo_labels import stored_labels
from .method import Step, Term


def losses(step: Step) -> list[Term]:
    terms = [labeled_term(step, weight=1), cutout_term("stored", step, stored_labels(step), weight=1)]
    return [term._replace(divisor=terms[0].divisor + terms[1].divisor) for term in terms]
