"""`labelmill scale`: the same training on nested subsets of the pool. Runs go side by side, one on each worker."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from threading import Lock
from typing import NamedTuple

import numpy as np

from ..pipeline.config import Config
from ..pipeline.fitting import Fitted
from ..storage.claims import Claim, claimed
from ..storage.documents import require_empty, require_same
from ..storage.errors import UserError
from ..storage.location import Location, Where
from ..storage.runs import PRETRAINED
from ..storage.selections import write_selection
from ..storage.sweeps import SweepRecord
from .cluster import check_worker_count
from .console import Result, timing, warn
from .dispatch import run_units
from .forecasting import describe_sweep, finished_runs
from .inputs import Inputs
from .launching import fetch_encoder, labels_alone, train_run
from .settings import Settings, read_training
from .work import Work


class _Run(NamedTuple):
    size: int
    config: Fitted


def scale(
    recipe: Where | None = None,
    *,
    labeled: Where,
    unlabeled: Where | Sequence[Where],
    val: Where,
    out: Where,
    sizes: str | Sequence[int],
    seeds: int = 3,
    steps: int | None = None,
    equal_epochs: bool = False,
    workers: int | None = None,
    settings: Settings | None = None,
) -> Result:
    """Measure what each size of pool adds, and forecast a larger one. Running it again continues or extends it."""
    began, root, inputs = time.monotonic(), Location.of(out), Inputs.open(labeled, unlabeled, val)
    asked = read_training(recipe, settings, steps)
    check_worker_count(workers)
    config, total = inputs.fit(Config.parse(asked, "train")), sum(map(len, inputs.pools))
    if config.method == "supervised" or seeds < 1:
        raise UserError("A sweep needs --unlabeled, a method that uses it, and --seeds of 1 or more.")
    wanted = _read_sizes(sizes, total)
    if not equal_epochs and max(wanted) > (most := (config.steps - config.burn_in) * config.batch):
        warn(f"A run draws only {most:,} pool images, so larger sizes will look alike. Raise --steps for a forecast.")
    defining = inputs.pins() | config.defining("train") | {"--equal-epochs": equal_epochs}

    with claimed(root) as claim:
        if not (saved := SweepRecord.find(root)):
            require_empty(root, "sweep")
        elif any("/checkpoints/" in file.name for file in root.walk()):
            require_same(root, saved.defining, defining)
        done, runs, own_seeds = finished_runs(root, saved) if saved else {}, [], range(config.seed, config.seed + seeds)
        record = SweepRecord(
            task=inputs.task,
            defining=defining,
            sizes=sorted({0, *wanted, *(size for size, _ in done)}),
            seeds=sorted({*own_seeds, *(seed for _, seed in done)}),
        )
        record.save(root)
        for seed, size in product(record.seeds, reversed(record.sizes)):
            with_pool = (config.steps - config.burn_in) * (size if size and equal_epochs else total) // total
            if (size, seed) not in done:
                changes = {"seed": seed, "steps": config.burn_in + max(1, with_pool)}
                runs.append(_Run(size, config.model_copy(update=changes)))
        if runs:
            _train_all(replace(inputs, pretrained=fetch_encoder(config.encoder, root)), runs, root, workers, claim)
            (root / PRETRAINED).delete()
    result = describe_sweep(root, record)
    if result["forecast"] is None:
        warn(f"No forecast. {result['finding']}")
    return result | {"resumed_from": len(done), **timing(began)}


def _read_sizes(sizes: str | Sequence[int], total: int) -> list[int]:
    texts = sizes.replace(",", " ").split() if isinstance(sizes, str) else [str(size) for size in sizes]
    if not all(text.isdecimal() and len(text) < 15 and (text == "0" or text[0] != "0") for text in texts):
        raise UserError(f"Cannot read --sizes {sizes}. Write whole numbers of images, as in --sizes 1000,4000,16000.")
    if not 0 < max(map(int, texts), default=0) <= total:
        raise UserError(f"--sizes {sizes} must lie between 1 and the pool's {total:,} images.")
    return list(map(int, texts))


def _train_all(inputs: Inputs, runs: list[_Run], root: Location, workers: int | None, claim: Claim) -> None:
    def prepared(run: _Run) -> tuple[Inputs, Fitted, Location]:
        folder = root / SweepRecord.folder(run.size, run.config.seed)
        return *(_subset(inputs, run, folder) if run.size else labels_alone(inputs, run.config)), folder / "run"

    def name(run: _Run) -> str:
        return f"size {run.size}, seed {run.config.seed}"

    files = [claim.file, *inputs.files]
    work = Work("Training", _Trainer, runs, lambda run: run.config.steps, files, prepared, name, "runs", runs[0].config)
    list(run_units(work, workers, claim))


def _subset(inputs: Inputs, run: _Run, folder: Location) -> tuple[Inputs, Fitted]:
    """The first images of the seed's own shuffle of all pools, so that each size holds the smaller ones."""
    starts = np.cumsum([0, *map(len, inputs.pools)])
    units = np.concatenate([start + pool.units for start, pool in zip(starts, inputs.pools, strict=False)])
    places = np.random.default_rng(run.config.seed).permutation(starts[-1]).argsort()[units]  # a volume has one
    chosen, pools, weights = places.argsort(kind="stable")[: run.size], [], []
    for number, pool in enumerate(inputs.pools):
        if len(own := chosen[(chosen >= starts[number]) & (chosen < starts[number + 1])] - starts[number]):
            own_parts = pool.manifest.parts if run.config.method == "self-training" else pool.manifest.kind.inputs
            parts = [part for part in own_parts if part != "truth"]
            pools.append(write_selection(pool, own, folder / f"pool-{number}", parts, {"size": run.size}))
            weights += (run.config.pool_weights or [])[number : number + 1]
    return replace(inputs, pools=pools), run.config.model_copy(update={"pool_weights": weights or None})


class _Trainer:
    """Trains in its own process. An actor may be handed its next run early, and that one waits."""

    def __init__(self) -> None:
        self._turn = Lock()
        self.on_progress: Callable[[int], object] = lambda steps: None

    def __call__(self, run: tuple[Inputs, Fitted, Location]) -> None:
        with self._turn:
            train_run(*run, workers=1, on_step=self.on_progress)
