"""Reading a stretch of steps' metrics from all workers at once, and noticing when a run has gone wrong."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..storage.errors import UserError, listed
from .fitting import Fitted
from .hardware import Worker
from .loader import Batch, SampleId
from .optimizers import lr_factor

MAX_NON_FINITE = 5  # steps in a row
ZERO_KEPT_STEPS = 100


class _Entry(NamedTuple):
    step: int  # counted from 1: the steps done
    metrics: list[str]
    samples: list[SampleId]
    bad: dict[str, str]
    seconds: float
    waited: float


class Monitor:
    """Every worker sees the same rows, so all of them stop together."""

    def __init__(
        self,
        config: Fitted,
        worker: Worker,
        columns: list[str],
        warn: Callable[[str], None],
        name_of: Callable[[SampleId], str],
        pools: int,
        on_classes: Callable[[int, np.ndarray], None],
    ) -> None:
        self._config, self._worker, self._columns, self._warn = config, worker, columns, warn
        self._name_of, self._pools, self._on_classes = name_of, pools, on_classes
        self._by_class: dict[int, Tensor] = {}
        self._entries: list[_Entry] = []
        self._ratios: list[Tensor] = []
        self._non_finite: list[list[str]] = []
        self._zero_kept = 0
        self.bad: dict[str, str] = {}

    def add(
        self, step: int, ratios: dict[str, Tensor], batch: Batch, seconds: float, waited: float, by_class: Tensor | None
    ) -> None:
        if by_class is not None:
            pools = self._worker.upload([np.array(pool) for _, pool, _ in batch.samples[-len(by_class) :]])
            self._by_class[step] = by_class.new_zeros(self._pools, *by_class.shape[1:]).index_add_(0, pools, by_class)
        self._entries.append(_Entry(step, list(ratios), batch.samples, batch.bad, seconds, waited))
        self._ratios += ratios.values()

    def read(self) -> list[dict[str, Any]]:
        """One row for each step since the last read. This is the only place where training waits for the device."""
        sums = self._worker.total(torch.stack(self._ratios)).tolist()
        values = (numerator / max(denominator, 1) for numerator, denominator in sums)
        rows, config = [], self._config
        for entries in zip(*self._worker.gather(self._entries), strict=True):
            step = entries[0].step
            row = {"step": step} | dict.fromkeys(self._columns) | {name: next(values) for name in entries[0].metrics}
            row["lr"] = config.lr * lr_factor(step - 1, config.steps, config.schedule, config.warmup)
            row["seconds"], row["data_seconds"] = entries[0].seconds, max(entry.waited for entry in entries)
            self._check(row, entries)
            rows.append(row)
        if self._by_class:
            totals = self._worker.total(torch.stack(list(self._by_class.values()))).cpu().numpy()
            for step, total in zip(self._by_class, totals, strict=True):
                self._on_classes(step, total)
        self._entries, self._ratios, self._by_class = [], [], {}
        return rows

    def _check(self, row: dict[str, Any], entries: tuple[_Entry, ...]) -> None:
        for name, reason in (item for entry in entries for item in entry.bad.items()):
            if name not in self.bad:
                self._warn(f"Skipping {name}: {reason}")
            self.bad[name] = reason

        if math.isfinite(row["gradient_norm"]):
            self._non_finite = []
        else:
            self._non_finite.append([self._name_of(sample) for entry in entries for sample in entry.samples])
            self._warn(
                f"Step {row['step']} had a non-finite gradient and changed nothing: {listed(self._non_finite[-1])}"
            )
        if len(self._non_finite) >= MAX_NON_FINITE:
            names = dict.fromkeys(name for names in reversed(self._non_finite) for name in names)
            raise UserError(
                f"The gradient was not finite in {MAX_NON_FINITE} steps in a row, up to step {row['step']}, on "
                f"{listed(names, 40)}. Look at those images, or start again with a lower lr or precision=fp32."
            )

        self._zero_kept = self._zero_kept + 1 if row.get("kept") == 0 else 0
        if self._zero_kept == min(ZERO_KEPT_STEPS, max(5, self._config.steps // 4)):
            self._warn(
                f"The pool has taught nothing for {self._zero_kept} steps: the teacher's mean confidence is "
                f"{row['confidence']:.2f}, and no label reaches threshold={self._config.threshold}. That is usual "
                "early on. If it lasts, train for longer, raise burn_in, or lower threshold."
            )
