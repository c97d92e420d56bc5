"""`labelmill train`: check the inputs, claim the run, and start its workers."""

import gc
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import numpy as np

from ..models.catalog import ENCODERS, fetch_pretrained
from ..pipeline.config import Config, Fitted
from ..pipeline.model_files import require_truth
from ..pipeline.plan import Plan
from ..pipeline.sampling import check_workers
from ..storage.claims import Claim, claimed
from ..storage.dataset import Dataset, Manifest
from ..storage.documents import require_empty, require_same
from ..storage.errors import UserError
from ..storage.location import Location, Where
from ..storage.runs import LAST, PRETRAINED, Pin, RunRecord, RunState
from .cluster import check_worker_count, connect, local_gpus, on_cluster
from .console import Result, timing, warn
from .inspection import describe_run, warn_of_overlap
from .nodes import Nodes
from .settings import Settings, read_recipe, read_settings
from .watching import Watcher


def train(
    recipe: Where | None = None,
    *,
    labeled: Where,
    unlabeled: Where | Sequence[Where] = (),
    val: Where | None = None,
    out: Where,
    steps: int | None = None,
    workers: int | None = None,
    settings: Settings | None = None,
) -> Result:
    """Train a student and its EMA teacher. Running it again continues from the latest checkpoint."""
    began = time.monotonic()
    asked = read_recipe(recipe) | read_settings(settings) | ({} if steps is None else {"steps": steps})
    names = unlabeled if isinstance(unlabeled, Sequence) and not isinstance(unlabeled, str) else [unlabeled]
    config = Config.parse(asked if names else {"method": "supervised"} | asked, "train")
    check_worker_count(workers)
    check_workers(config.batch, config.group, workers or 1)
    truth, pools = Dataset.open(labeled), [Dataset.open(name) for name in names]
    held_out = None if val is None else Dataset.open(val)
    config = _fit(config, truth, pools, held_out)

    run = Location.of(out)
    record = RunRecord(
        task=truth.manifest.task,
        classes=truth.manifest.classes,
        config=config.used_by("train"),
        labeled=Pin.of(truth),
        unlabeled=[Pin.of(pool) for pool in pools],
        val=None if held_out is None else Pin.of(held_out),
    )
    with claimed(run) as claim, ExitStack() as stack:
        saved, state = RunRecord.find(run), RunState.find(run) or RunState()
        if saved is None:
            require_empty(run, "run")
        elif state.checkpoints:  # a run that has stored nothing yet binds no setting
            require_same(run, saved.inputs(), record.inputs())
            require_same(run, saved.config, config.defining("train"))
        watcher = Watcher(config, claim, stack)
        if state.step < config.steps or not (run / LAST).is_file():
            plan = Plan(config, run, truth, [] if config.method == "supervised" else pools, held_out)
            plan.pretrained = None if state.checkpoints else _fetch_encoder(config.encoder)
            record.save(run)
            _launch(plan, workers, claim, watcher)
    start = state.step if watcher.start is None else watcher.start
    result = describe_run(run, record, RunState.find(run) or state)
    return result | {"resumed_from": start} | timing(began, 2 * config.batch * (config.steps - start))


def _fit(config: Config, labeled: Dataset, pools: list[Dataset], val: Dataset | None) -> Fitted:
    """Check that the data sets suit each other and the settings, and choose what was left open."""
    if not labeled.is_labeled:
        raise UserError(f"--labeled {labeled.location} has no masks. Pack it again with --masks or --list.")
    if val is not None:
        require_truth(val, labeled.manifest.classes, str(labeled.location))
        for trained_on in (labeled, *pools):
            warn_of_overlap(val, trained_on)
    if config.method != "supervised" and not pools:
        raise UserError(
            f"The method {config.method} needs a pool. Add --unlabeled DATASET, or --set method=supervised."
        )
    if config.pool_weights and len(config.pool_weights) != len(pools):
        raise UserError(
            f"pool_weights has {len(config.pool_weights)} numbers for {len(pools)} pools. Give one for each."
        )
    short_sides = np.minimum(labeled.column("width"), labeled.column("height"))
    return config.fitted(sum(map(len, pools)) or len(labeled), int(np.median(short_sides)))


def _fetch_encoder(name: str) -> Location | None:
    try:
        path = fetch_pretrained(ENCODERS[name])
    except OSError as error:
        raise UserError(
            f"Cannot get the weights of {name} (timm/{ENCODERS[name].timm_name}) from huggingface.co: "
            f"{str(error).splitlines()[0]} Check the connection, or set HF_HOME to a cache that holds them."
        ) from error
    return Location.of(path) if path else None


def _launch(plan: Plan, workers: int | None, claim: Claim, watcher: Watcher) -> None:
    """Train to the end. When the device's memory runs out, go on from the last checkpoint with half the micro-batch."""
    import torch

    from ..pipeline.hardware import GPU_MICRO_BATCH

    if on_cluster() and plan.pretrained:  # so that the hub is asked once, and only by this node
        with plan.pretrained.reading() as cached, (plan.run / PRETRAINED).writing() as path:
            shutil.copyfile(cached, path)
        plan.pretrained = plan.run / PRETRAINED
    if workers is None and not on_cluster():
        workers = max(1, min(local_gpus(plan.config.device), plan.config.batch // plan.config.group))
    is_here = workers == 1 and not on_cluster()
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
        train_on(nodes, plan, workers, [claim.file, *(data.location / Manifest.FILE for data in datasets)], watcher)
