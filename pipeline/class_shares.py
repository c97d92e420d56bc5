"""Each class's share of a run's pseudo-labels over time, and noticing one that vanishes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..storage.errors import listed
from .plan import Plan

ROWS_PER_RUN = 100
FREE_DRIFT = 2.0  # the factor by which a class's share may move before that is drift
LEAST_SHARE = 0.002  # below which a share is mostly chance
LEAST_EXPECTED = 10  # pseudo-labels of a class, for their absence to mean something
LEAST_CROPS = 5  # for each class, since pixels come by the image and most images show few classes
VANISHED = 0.05  # of its labelled share


class ClassShares:
    """Takes (pools, K, 3) sums over the pseudo-labels: their count, those kept, and their confidence."""

    def __init__(self, plan: Plan, warn: Callable[[str], None]) -> None:
        self._config, self._warn = plan.config, warn
        self._classes, self._labeled = plan.labeled.manifest.classes, plan.labeled.manifest.shares
        self._sums = np.zeros((len(plan.pools), len(self._classes), 3))
        self._kept = np.zeros(len(self._classes))  # over a longer stretch, in which a rare class has had its chance
        self._rows: list[dict[str, Any]] = []
        self._named: set[str] = set()

    def add(self, step: int, sums: np.ndarray) -> None:
        config = self._config
        self._sums += sums
        self._kept += sums[..., 1].sum(0)
        if step % max(1, config.steps // ROWS_PER_RUN) == 0:
            self._close(step)
        stretch = min(max(config.steps // 10, 100), config.steps - config.burn_in)
        stretch = max(stretch, LEAST_CROPS * len(self._classes) // config.batch)
        if (config.steps - step) % stretch == 0 and step - config.burn_in >= stretch:
            self._check(step)

    def take_rows(self, step: int) -> list[dict[str, Any]]:
        self._close(step)
        rows, self._rows = self._rows, []
        return rows

    def _close(self, step: int) -> None:
        for pool, sums in enumerate(self._sums):
            if not (total := sums[:, 0].sum()):
                continue
            for number, (pixels, kept, confidence) in enumerate(sums.tolist()):
                self._rows.append(
                    {"step": step, "pool": pool, "class_id": number, "class": self._classes[number]}
                    | {"count": int(pixels), "share": pixels / total, "labeled_share": self._labeled[number]}
                    | {"kept": kept / pixels if pixels else None, "confidence": confidence / pixels if pixels else None}
                )
        self._sums[:] = 0

    def _check(self, step: int) -> None:
        expected = self._labeled * self._kept.sum()
        is_gone = (self._kept < VANISHED * expected) & (expected >= LEAST_EXPECTED)
        gone = [name for name, flag in zip(self._classes, is_gone, strict=True) if flag and name not in self._named]
        if gone:
            self._warn(
                f"By step {step}, almost no pseudo-label is of {listed(gone, 10)}: under a twentieth of the labelled "
                "share. If the pool does show that, label more of it, or raise balance or lower threshold."
            )
        self._named.update(gone)
        self._kept[:] = 0
