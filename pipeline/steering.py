"""Counting a step's pseudo-labels by class, and keeping the classes' shares from drifting."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from .class_shares import FREE_DRIFT, LEAST_SHARE
from .methods.method import Step


def steering(step: Step) -> Tensor | None:
    """(K,) what to add to the teacher's logits, to pull the recent class shares back towards the first."""
    if "shares" not in step.memory:
        return None
    first, recent = (step.memory["shares"] + LEAST_SHARE).log()
    return F.softshrink(first - recent, math.log(FREE_DRIFT))


def record_labels(step: Step, label: Tensor, confidence: Tensor, kept: Tensor, valid: Tensor) -> None:
    """Each is (unlabelled slots, N)."""
    config, classes = step.config, len(step.log_prior)
    values = torch.stack([valid, kept, confidence * valid], dim=2)
    index = label.long().clamp(max=classes - 1)[..., None].expand_as(values)
    step.by_class = values.new_zeros(len(values), classes, 3).scatter_add_(1, index, values)
    every, sure, summed = step.by_class.sum((0, 1))
    step.record("kept", sure, every)
    step.record("confidence", summed, every)
    if config.steer:
        counts = step.worker.total(step.by_class[..., 0].sum(0))
        done, window = step.number - config.burn_in, max(20, config.steps // 8)
        first, recent = step.memory.get("shares", counts.new_zeros(2, classes))
        recent = recent.lerp(counts / counts.sum().clamp(min=1), 1 / min(done + 1, window))
        step.memory["shares"] = torch.stack([recent if done < window else first, recent])
