"""Loss scaling for fp16, whose small gradients would otherwise round to zero. Its state stays on the device."""

import torch
from torch import Tensor

FIRST = 2.0**16
GROWTH_STEPS = 2000


class LossScale:
    def __init__(self, device: torch.device, is_needed: bool) -> None:
        self.state = torch.tensor([FIRST if is_needed else 1.0, 0.0], device=device)  # the factor, and its good steps
        self._most = 2.0**24 if is_needed else 1.0

    @property
    def factor(self) -> Tensor:
        return self.state[0]

    def update(self, is_finite: Tensor) -> Tensor:
        """Halve the factor after an overflow, and double it after a long stretch without. Returns if it was halved."""
        factor, good = self.state[0], (self.state[1] + 1) * is_finite
        is_halved, is_doubled = ~is_finite & (factor > 1), good >= GROWTH_STEPS
        factor = torch.where(is_halved, factor / 2, (factor * (1 + is_doubled)).clamp(max=self._most))
        self.state = torch.stack([factor, good * ~is_doubled])
        return is_halved
