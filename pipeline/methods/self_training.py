"""The retraining of ST (Yang et al., arXiv 2106.05095): one mean loss over labels and stored pseudo-labels.

Only the pseudo-labelled images get strong changes, which keep the student from copying its teacher.
"""

from .method import Step, Term


def losses(step: Step) -> list[Term]:
    terms = [step.task.labeled_term(step, 1), step.task.stored_term("stored", step, step.unlabeled_weight)]
    both = terms[0].losses[0].divisor + terms[1].losses[0].divisor
    return [term._replace(losses=[term.losses[0]._replace(divisor=both)]) for term in terms]
