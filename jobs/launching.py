"""One training run: check its inputs, claim it, and start its workers."""

import gc
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..models.catalog import ENCODERS, fetch_pretrained
from ..pipeline.config import Config, Fitted
from ..pipeline.default_recipe import Data
from ..pipeline.model_files import ModelFile, require_truth
from ..pipeline.plan import Plan
from ..storage.claims import Claim, claimed
from ..storage.dataset import Dataset, Manifest
from ..storage.documents import require_empty, require_same
from ..storage.errors import UserError, listed
from ..storage.location import Location, Where
from ..storage.runs import LAST, PRETRAINED, Pin, RunRecord, RunState
from .cluster import connect, local_gpus, on_cluster
from .console import Result, timing, warn
from .inspection import warn_of_overlap
from .nodes import Nodes
from .run_results import describe_classes, describe_run
from .watching import Watcher


@dataclass
class Inputs:
    labeled: Dataset
    pools: list[Dataset]
    val: Dataset | None
    teacher: ModelFile | None = None
    pretrained: Location | None = None  # the encoder's first weights, where they have been fetched already

    @staticmethod
    def open(labeled: Where, unlabeled: Where | Sequence[Where], val: Where | None) -> "Inputs":
        names = unlabeled if isinstance(unlabeled, Sequence) and not isinstance(unlabeled, str) else [unlabeled]
        return Inputs(Dataset.open(labeled), list(map(Dataset.open, names)), None if val is None else Dataset.open(val))

    def pins(self) -> dict[str, list[str]]:
        """What a job of several runs must find again."""
        sets = {"--labeled": [self.labeled], "--unlabeled": self.pools, "--val": [self.val] if self.val else []}
        return {option: [str(Pin.of(dataset)) for dataset in own] for option, own in sets.items()}

    def fit(self, asked: dict[str, Any]) -> Fitted:
        """Check that the inputs suit each other and the settings, and choose what was left open."""
        labeled, pools, teacher = self.labeled, self.pools, self.teacher
        are_stored = all(pool.manifest.model for pool in pools) and not teacher
        method = "supervised" if not pools else "self-training" if are_stored else "unimatch-v2"
        config = Config.parse(asked | ({"method": method} if asked.get("method", "auto") == "auto" else {}), "train")
        if not labeled.is_labeled:
            raise UserError(f"--labeled {labeled.location} has no masks. Pack it again with --masks or --list.")
        if labeled.manifest.model:
            warn(f"--labeled {labeled.location} holds a model's masks, which will be learnt as the truth.")
        if self.val is not None:
            require_truth(self.val, labeled.manifest.classes, str(labeled.location))
            if self.val.manifest.model:
                raise UserError(f"--val {self.val.location} holds a model's masks. Give a data set with true ones.")
            for trained_on in (labeled, *pools):
                warn_of_overlap(self.val, trained_on)
        if config.method != "supervised" and not pools:
            raise UserError(
                f"The method {config.method} needs a pool. Add --unlabeled DATASET, or --set method=supervised."
            )
        if config.pool_weights and len(config.pool_weights) != len(pools):
            raise UserError(
                f"pool_weights has {len(config.pool_weights)} numbers for {len(pools)} pools. Give one for each."
            )
        if teacher and config.method in ("supervised", "self-training"):
            raise UserError("--teacher labels a pool during the run. Give --unlabeled, with unimatch-v2 or fixmatch.")
        if teacher:
            _require_classes(f"--teacher {teacher.location}", teacher.card.classes, labeled)
        short_side = int(np.median(np.minimum(labeled.column("width"), labeled.column("height"))))
        return config.fitted(Data(sum(map(len, pools)) or len(labeled), short_side, len(labeled)), bool(teacher))


def labels_alone(inputs: Inputs, config: Fitted) -> tuple[Inputs, Fitted]:
    """The same run without the pool."""
    changes = {"method": "supervised", "burn_in": 0, "pool_weights": None}
    return replace(inputs, pools=[], teacher=None), config.model_copy(update=changes)


def train_run(
    inputs: Inputs, config: Fitted, run: Location, workers: int | None, on_step: Callable[[int], object] | None = None
) -> Result:
    """With `on_step` the run is a part of a larger job: it stays in this process, and shows only its warnings."""
    began, truth, pools, held_out, teacher = time.monotonic(), inputs.labeled, inputs.pools, inputs.val, inputs.teacher
    for pool in pools if config.method == "self-training" else ():
        _require_stored_labels(pool, truth, config)
    record = RunRecord(
        task=truth.manifest.task,
        classes=truth.manifest.classes,
        shares=truth.manifest.shares.tolist(),
        config=config.used_by("train"),
        labeled=Pin.of(truth),
        unlabeled=[Pin.of(pool) for pool in pools],
        val=None if held_out is None else Pin.of(held_out),
        teacher=teacher and teacher.digest,
    )
    with claimed(run) as claim, ExitStack() as stack:
        saved, state = RunRecord.find(run), RunState.find(run) or RunState()
        if saved is None:
            require_empty(run, "run")
        elif state.checkpoints:  # a run that has stored nothing yet binds no setting
            require_same(run, saved.inputs(), record.inputs())
            require_same(run, saved.config, config.defining("train"))
        watcher = Watcher(config, claim, stack, on_step)
        if state.step < config.steps or not (run / LAST).is_file():
            plan = Plan(config, run, truth, [] if config.method == "supervised" else pools, held_out, teacher)
            record.save(run)
            plan.pretrained = None if state.checkpoints else inputs.pretrained or fetch_encoder(config.encoder, run)
            _launch(plan, workers, claim, watcher, is_nested=on_step is not None)
    start = state.step if watcher.start is None else watcher.start
    state = RunState.find(run) or state
    result = describe_run(run, record, state) | {"classes": describe_classes(run, record, state)}
    return result | {"resumed_from": start} | timing(began, 2 * config.batch * (config.steps - start))


def _require_classes(owner: str, classes: list[str], labeled: Dataset) -> None:
    if classes != labeled.manifest.classes:
        raise UserError(
            f"{owner} has the classes {listed(classes, 25)}, and {labeled.location} has "
            f"{listed(labeled.manifest.classes, 25)}. They must be the same, in the same order."
        )


def _require_stored_labels(pool: Dataset, labeled: Dataset, config: Fitted) -> None:
    if not pool.is_labeled:
        raise UserError(f"self-training learns stored labels, and {pool.location} has none. Label it, or use --rounds.")
    _require_classes(str(pool.location), pool.manifest.classes, labeled)
    if config.threshold and "confidence" not in pool.manifest.parts:
        raise UserError(f"threshold={config.threshold:g} needs confidence maps, and {pool.location} has none. Use 0.")


def fetch_encoder(name: str, output: Location) -> Location | None:
    """On a cluster the weights are copied to the output, so that the hub is asked once, and only by this node."""
    try:
        path = fetch_pretrained(ENCODERS[name])
    except OSError as error:
        raise UserError(
            f"Cannot get the weights of {name} (timm/{ENCODERS[name].timm_name}) from huggingface.co: "
            f"{str(error).splitlines()[0]} Check the connection, or set HF_HOME to a cache that holds them."
        ) from error
    if not path or not on_cluster():
        return Location.of(path) if path else None
    with (output / PRETRAINED).writing() as copy:
        shutil.copyfile(path, copy)
    return output / PRETRAINED


def _launch(plan: Plan, workers: int | None, claim: Claim, watcher: Watcher, is_nested: bool) -> None:
    """Train to the end. When the device's memory runs out, go on from the last checkpoint with half the micro-batch."""
    import torch

    from ..pipeline.hardware import GPU_MICRO_BATCH

    if workers is None and not on_cluster():
        workers = max(1, min(local_gpus(plan.config.device), plan.config.batch // plan.config.group))
    is_here = is_nested or (workers == 1 and not on_cluster())
    with nullcontext() if is_here else connect(workers) as nodes, watcher.saving_on_signals():
        while True:
            try:
                return _train_once(plan, nodes, workers, claim, watcher)
            except torch.OutOfMemoryError:
                half = min(plan.config.micro_batch or GPU_MICRO_BATCH, 2 * plan.config.batch) // 2
            if not half:
                raise UserError("One crop does not fit the device's memory. Free it, or use a smaller crop or encoder.")
            warn(f"The device ran out of memory. Going on with micro_batch={half}; the batch stays the same.")
            plan = replace(plan, config=plan.config.model_copy(update={"micro_batch": half}))
            gc.collect()


def _train_once(plan: Plan, nodes: Nodes | None, workers: int | None, claim: Claim, watcher: Watcher) -> None:
    if nodes is None:
        from ..pipeline.hardware import Worker
        from ..pipeline.loop import Training

        Training(plan, Worker.alone(plan.config.device), watcher.show).run()
    else:
        from .ray_train import train_on

        datasets = [plan.labeled, *plan.pools, *([plan.val] if plan.val else [])]
        files = [claim.file, *(data.location / Manifest.FILE for data in datasets)]
        train_on(nodes, plan, workers, files + ([plan.teacher.location] if plan.teacher else []), watcher)
