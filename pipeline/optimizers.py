"""The optimiser and its schedule. Both kinds are fused, so that a flag on the device can make a step change nothing."""

import math
from typing import Any

import torch

from .fitting import Fitted

MOMENTUM = 0.9
FIRST_LR = 0.001  # of the full rate, where a warm-up starts
SCHEDULES = {
    "poly": lambda done: (1 - done) ** 0.9,
    "step": lambda done: 1 if done < 2 / 3 else 0.1,
    "cosine": lambda done: math.cos(7 * math.pi * done / 16),
}


def lr_factor(step: int, steps: int, schedule: str = "poly", warmup: float = 0) -> float:
    rise = min(1, FIRST_LR + (1 - FIRST_LR) * step / (warmup * steps)) if warmup else 1
    return rise * SCHEDULES[schedule](step / steps)


def make_optimizer(groups: list[dict[str, Any]], config: Fitted) -> Any:
    """With all its state in place, so that a checkpoint has the same tensors whichever parameters have been used."""
    is_adam, options = config.optimizer == "adamw", {"weight_decay": config.weight_decay, "fused": True}
    optimizer = (
        torch.optim.AdamW(groups, **options) if is_adam else torch.optim.SGD(groups, momentum=MOMENTUM, **options)
    )
    for parameter in (parameter for group in groups for parameter in group["params"]):
        # The fused kernel walks raw memory, so each moment must be laid out as its parameter is.
        moments = ("exp_avg", "exp_avg_sq") if is_adam else ("momentum_buffer",)
        optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
        optimizer.state[parameter] |= {"step": parameter.new_zeros(())} if is_adam else {}
    return optimizer
