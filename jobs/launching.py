"""One training run: claim it, and start its workers."""

import gc
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace

from ..models.catalog import fetch_pretrained
from ..pipeline.fitting import Fitted
from ..pipeline.plan import Plan
from ..storage.claims import claimed
from ..storage.dataset import Dataset
from ..storage.documents import require_empty, require_same
from ..storage.errors import UserError
from ..storage.location import Location
from ..storage.runs import LAST, PRETRAINED, Pin, RunRecord, RunState
from .cluster import connect, local_gpus, on_cluster
from .console import Result, timing, warn
from .inputs import Inputs
from .nodes import Nodes
from .run_results import describe_classes, describe_run
from .watching import Watcher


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
        _require_stored_labels(pool, inputs, config)
    pools_used = [] if config.method == "supervised" else pools
    overlaps = [(inputs.held_out(dataset), len(dataset)) for dataset in (truth, *pools_used)]
    left_out = [rows if len(rows) < count else rows[:0] for rows, count in overlaps]
    record = RunRecord(
        task=truth.manifest.task,
        classes=truth.manifest.classes,
        shares=truth.manifest.shares.tolist(),
        config=config.used_by("train"),
        labeled=Pin.of(truth),
        unlabeled=[Pin.of(pool) for pool in pools],
        val=None if held_out is None else Pin.of(held_out),
        is_held_out=all(len(rows) < count for rows, count in overlaps),
        teacher=teacher and teacher.digest,
        init=inputs.init and inputs.init.digest,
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
            plan = Plan(config, inputs.card(config), run, truth, pools_used, held_out, left_out, teacher, inputs.init)
            plan.is_held_out = record.is_held_out
            record.save(run)
            if not state.checkpoints and not inputs.init:
                plan.pretrained = inputs.pretrained or fetch_encoder(config.encoder, run)
            _launch(plan, workers, [claim.file, *inputs.files], watcher, is_nested=on_step is not None)
    start = state.step if watcher.start is None else watcher.start
    state = RunState.find(run) or state
    result: Result = describe_run(run, record, state) | {"classes": describe_classes(run, record, state)}
    for stream, own in {"labeled_images": left_out[:1], "unlabeled_images": left_out[1:]}.items():
        result[stream] |= {"held_out": count} if (count := sum(map(len, own))) else {}
    return result | {"resumed_from": start} | timing(began, 2 * config.batch * (config.steps - start))


def _require_stored_labels(pool: Dataset, inputs: Inputs, config: Fitted) -> None:
    if not pool.is_labeled:
        raise UserError(f"self-training learns stored labels, and {pool.location} has none. Label it, or use --rounds.")
    inputs.require_same_labels(str(pool.location), pool.manifest)
    if config.threshold and pool.manifest.kind.has_masks and not pool.manifest.has_confidence:
        raise UserError(f"threshold={config.threshold:g} needs confidence maps, and {pool.location} has none. Use 0.")


def fetch_encoder(name: str, output: Location) -> Location | None:
    """On a cluster the weights are copied to the output, so that the hub is asked once, and only by this node."""
    try:
        path = fetch_pretrained(name)
    except OSError as error:
        raise UserError(
            f"Cannot get the weights of {name} from huggingface.co ({type(error).__name__}). "
            "Check the connection, set HF_HOME to a cache that holds them, or name a folder."
        ) from error
    if not path or not on_cluster():
        return Location.of(path) if path else None
    with (output / PRETRAINED).writing() as copy:
        shutil.copyfile(path, copy)
    return output / PRETRAINED


def _launch(plan: Plan, workers: int | None, files: list[Location], watcher: Watcher, is_nested: bool) -> None:
    """Train to the end. When the device's memory runs out, go on from the last checkpoint with half the micro-batch."""
    import torch

    from ..pipeline.hardware import GPU_MICRO_BATCH

    if workers is None and not on_cluster():
        workers = max(1, min(local_gpus(plan.config.device), plan.config.least_slots // plan.config.group))
    is_here = is_nested or (workers == 1 and not on_cluster())
    with nullcontext() if is_here else connect(workers) as nodes, watcher.saving_on_signals():
        while True:
            try:
                return _train_once(plan, nodes, workers, files, watcher)
            except torch.OutOfMemoryError:
                half = min(plan.config.micro_batch or GPU_MICRO_BATCH, 2 * plan.config.batch) // 2
            if not half:
                raise UserError("One crop does not fit the device's memory. Free it, or use a smaller crop or encoder.")
            warn(f"The device ran out of memory. Going on with micro_batch={half}; the batch stays the same.")
            plan = replace(plan, config=plan.config.model_copy(update={"micro_batch": half}))
            gc.collect()


def _train_once(plan: Plan, nodes: Nodes | None, workers: int | None, files: list[Location], watcher: Watcher) -> None:
    if nodes is None:
        from ..pipeline.hardware import Worker
        from ..pipeline.loop import Training

        Training(plan, Worker.alone(plan.config.device), watcher.show).run()
    else:
        from .ray_train import train_on

        train_on(nodes, plan, workers, files, watcher)
