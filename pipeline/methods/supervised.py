"""Labels alone. The loader gives this method twice the batch, so that it sees as many images as the others."""

from ..segmentation.losses import labeled_term
from .method import Step, Term


def losses(step: Step) -> list[Term]:
    return [labeled_term(step, weight=1)]
