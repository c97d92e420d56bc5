"""FixMatch with an EMA teacher: L = (L_x + L_1) / 2."""

from .method import Step, Term


def losses(step: Step) -> list[Term]:
    task = step.task
    guess = task.pseudo_labels(step)
    return [task.labeled_term(step, 1 / 2), task.strong_term("strong_1", step, guess, step.unlabeled_weight / 2)]
