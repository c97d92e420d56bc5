"""The method seam: a method turns one step's batches into named losses."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..fitting import Fitted
from ..hardware import Worker
from ..loader import Batch
from ..sampling import Purpose


@dataclass
class Step:
    """What a method sees of one step on one worker."""

    config: Fitted
    batch: Batch
    teacher: Any  # whichever network labels the pool
    worker: Worker
    log_prior: Tensor  # (K,) of the labelled set's class shares
    number: int = 0
    task: Any = None  # the task's module of terms: see `Task.terms`
    average: Any = None  # the student's moving average
    compiled: bool = False
    memory: dict[str, Tensor] = field(default_factory=dict)  # lasts from step to step, and is saved in checkpoints
    by_class: Tensor | None = None  # (unlabelled slots, K, 3) the pseudo-labels: count, kept, and summed confidence
    ratios: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def micro_batch(self) -> int:
        return self.worker.micro_batch(self.config.micro_batch, self.config.crop)

    @property
    def labeled_weight(self) -> float:
        """So that a labelled crop weighs as much as it does in an even batch."""
        return max(1, self.config.labeled_ratio) if self.config.uses_pool(self.number) else 1

    @property
    def unlabeled_weight(self) -> float:
        config = self.config
        return config.unlabeled_weight * (min(1, (self.number - config.burn_in) / config.ramp) if config.ramp else 1)

    @property
    def dropout_widths(self) -> list[int]:
        """Of the maps that channel dropout acts on."""
        return [self.average.head.width] if self.config.dropout == "classifier" else self.average.encoder.widths

    def dropout(self, scale: Tensor | None, rows: slice) -> dict[str, Tensor]:
        """The student's options for these rows of channel factors."""
        if scale is None or self.config.dropout == "none":
            return {}
        return {"feature_scale" if self.config.dropout == "classifier" else "tap_scale": scale[rows]}

    def record(self, name: str, numerator: Tensor, denominator: Tensor) -> None:
        """Log a ratio whose two parts are summed over the workers."""
        self.ratios[name] = (numerator, denominator)


class Loss(NamedTuple):
    """`weight` · Σ total / Σ `divisor`, with both sums over all workers and micro-batches."""

    name: str
    weight: float
    divisor: Tensor


class Term(NamedTuple):
    """One stream of images through the student, and the losses that come of it."""

    losses: list[Loss]
    rows: int
    total: Callable[[Any, slice], Tensor]  # each loss's sum over these rows
    together: int = 1  # rows that an order statistic needs in one pass
    stream: Purpose = Purpose.UNLABELED


Method = Callable[[Step], list[Term]]
