"""FixMatch with an EMA teacher and CutMix: L = (L_x + L_1) / 2."""

from ..segmentation.losses import labeled_term, strong_term
from ..segmentation.pseudo_labels import pseudo_labels
from .method import Step, Term


def losses(step: Step) -> list[Term]:
    return [labeled_term(step, weight=1 / 2), strong_term("strong_1", step, pseudo_labels(step), weight=1 / 2)]
