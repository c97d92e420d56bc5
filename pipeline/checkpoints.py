"""Saving and restoring a run: checkpoints, the best and last weights, and the state that commits them."""

import re
from dataclasses import replace

from safetensors.torch import load_file

from ..models.weights import ModelCard, read_fields, save_tensors, save_weights
from ..storage.errors import DamagedError
from ..storage.location import Location, is_partial
from ..storage.runs import BEST, LAST, PRETRAINED, Checkpoint, RunState, file_digest
from .learner import Learner


def save(run: Location, state: RunState, learner: Learner, card: ModelCard) -> None:
    """Store the learner as it is after `state.step` steps, then drop the checkpoints that are no longer kept."""
    checkpoint = Checkpoint(step=state.step, digest="")
    with (run / checkpoint.file).writing() as path:
        save_tensors(path, "checkpoint", learner.state(), {"step": state.step})
        checkpoint.digest = file_digest(Location(str(path)))

    leader = state.latest[0] if state.latest else None
    role = leader.role if leader else "student" if learner.config.method == "supervised" else "teacher"
    score = leader.score if leader and leader.step == state.step else None
    for name in [LAST, BEST] if state.best and state.best.step == state.step else [LAST]:
        with (run / name).writing() as path:
            save_weights(
                path, replace(card, role=role, step=state.step, score=score), learner.models[role].state_dict()
            )

    earlier = [kept for kept in state.checkpoints if kept.step < state.step]
    state.checkpoints = [*earlier, checkpoint][-learner.config.keep_checkpoints :]
    state.save(run)
    kept = {checkpoint.file for checkpoint in state.checkpoints}
    for file in run.files():
        is_ours = (
            re.fullmatch(r"checkpoints/\d{9}\.safetensors", file.name)
            or file.name == PRETRAINED
            or is_partial(file.name)
        )
        if is_ours and file.name not in kept:
            (run / file.name).delete()


def restore(run: Location, state: RunState, learner: Learner) -> int:
    """Load the newest checkpoint that is whole. Returns its step."""
    for checkpoint in reversed(state.checkpoints):
        if (run / checkpoint.file).is_file():
            with (run / checkpoint.file).reading() as path:
                if file_digest(Location(str(path))) == checkpoint.digest:
                    learner.restore(load_file(path))
                    return read_fields(path, "checkpoint")["step"]
    raise DamagedError(f"Every checkpoint in {run / 'checkpoints'} is missing or damaged. Restore one, or start anew.")
