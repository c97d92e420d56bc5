"""The method seam: a method turns one step's batches into named losses."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from ..config import Fitted
from ..hardware import Worker
from ..loader import Batch


@dataclass
class Step:
    """What a method sees of one step on one worker."""

    config: Fitted
    batch: Batch
    teacher: nn.Module
    worker: Worker
    log_prior: Tensor  # (K,) of the labelled set's class shares
    number: int = 0
    compiled: bool = False
    memory: dict[str, Tensor] = field(default_factory=dict)  # lasts from step to step, and is saved in checkpoints
    by_class: Tensor | None = None  # (unlabelled slots, K, 3) the pseudo-labels: count, kept, and summed confidence
    ratios: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def micro_batch(self) -> int:
        return self.worker.micro_batch(self.config.micro_batch, self.config.crop)

    def record(self, name: str, numerator: Tensor, denominator: Tensor) -> None:
        """Log a ratio whose two parts are summed over the workers."""
        self.ratios[name] = (numerator, denominator)


class Term(NamedTuple):
    """One named loss: `weight` · Σ `total` / Σ `divisor`, with both sums over all workers and micro-batches."""

    name: str
    weight: float
    divisor: Tensor
    rows: int
    total: Callable[[nn.Module, slice], Tensor]  # the summed loss of the student on these rows
    together: int = 1  # rows that an order statistic needs in one pass


Method = Callable[[Step], list[Term]]
