"""Labels alone. The loader gives this method twice the batch, so that it sees as many images as the others."""

from .method import Step, Term


def losses(step: Step) -> list[Term]:
    return [step.task.labeled_term(step, 1)]
