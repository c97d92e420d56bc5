"""Saving and restoring a run: checkpoints, the best and last weights, and the state that commits them."""

import re
from dataclasses import replace

from safetensors.torch import load_file

from ..models.weights import ModelCard, read_fields, save_tensors, save_weights
from ..storage.errors import DamagedError
from ..storage.location import Location
from ..storage.references import REFERENCE_FILES, Reference
from ..storage.runs import BEST, LAST, PRETRAINED, Checkpoint, RunState, file_digest, snapshot_file
from .learner import Learner


def leading_role(state: RunState, learner: Learner) -> str:
    if state.latest:
        return state.latest[0].role
    return "student" if learner.config.method == "supervised" else learner.config.labels_from


def save(run: Location, state: RunState, learner: Learner, card: ModelCard, reference: Reference | None) -> None:
    """Store the learner as it is after `state.step` steps, then drop what is no longer kept.

    A `reference` describes the leading model at this step, and replaces the earlier one.
    """
    checkpoint = Checkpoint(step=state.step, digest="")
    with (run / checkpoint.file).writing() as path:
        save_tensors(path, "checkpoint", learner.state(), {"step": state.step})
        checkpoint.digest = file_digest(Location(str(path)))

    role = leading_role(state, learner)
    score = state.latest[0].score if state.latest and state.latest[0].step == state.step else None
    names = [LAST, *([BEST] if state.best and state.best.step == state.step else [])]
    for name in names + ([snapshot_file(state.step)] if state.step in learner.config.snapshot_steps else []):
        with (run / name).writing() as path:
            save_weights(
                path, replace(card, role=role, step=state.step, score=score), learner.models[role].state_dict()
            )
            if reference and name == LAST:
                state.reference = file_digest(Location(str(path)))
                reference.save(run, state.reference)

    earlier = [kept for kept in state.checkpoints if kept.step < state.step]
    state.checkpoints = [*earlier, checkpoint][-learner.config.keep_checkpoints :]
    state.save(run)
    kept = {checkpoint.file for checkpoint in state.checkpoints}

    def is_stale(name: str) -> object:
        if REFERENCE_FILES.fullmatch(name):
            return name.split("/")[1] != state.reference
        return name == PRETRAINED or (name not in kept and re.fullmatch(r"checkpoints/\d{9}\.safetensors", name))

    for name in filter(REFERENCE_FILES.fullmatch, run.clear(is_stale)):
        (run / name).parent.remove_if_empty()


def restore(run: Location, state: RunState, learner: Learner) -> int:
    """Load the newest checkpoint that is whole. Returns its step."""
    for checkpoint in reversed(state.checkpoints):
        if (run / checkpoint.file).is_file():
            with (run / checkpoint.file).reading() as path:
                if file_digest(Location(str(path))) == checkpoint.digest:
                    learner.restore(load_file(path))
                    return read_fields(path, "checkpoint")["step"]
    raise DamagedError(f"Every checkpoint in {run / 'checkpoints'} is missing or damaged. Restore one, or start anew.")
