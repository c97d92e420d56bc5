"""`labelmill train`: check the inputs, claim the run, and start its workers."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from ..models.catalog import ENCODERS, fetch_pretrained
from ..pipeline.config import Config, Fitted
from ..pipeline.model_files import require_truth
from ..pipeline.plan import Event, Plan
from ..pipeline.sampling import check_workers
from ..storage.dataset import Dataset
from ..storage.documents import require_empty, require_same
from ..storage.errors import UserError
from ..storage.location import Location, Where
from ..storage.runs import Pin, RunRecord, RunState
from .cluster import check_worker_count, connect, local_gpus, on_cluster
from .console import Bar, Result, note, progress, timing, warn
from .inspection import describe_run, warn_of_overlap
from .settings import Settings, read_recipe, read_settings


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
    saved, state = RunRecord.find(run), RunState.find(run) or RunState()
    if saved is None:
        require_empty(run, "run")
    elif state.checkpoints:  # a run that has stored nothing yet binds no setting
        require_same(run, saved.inputs(), record.inputs())
        require_same(run, saved.config, config.defining("train"))

    start = state.step
    if start < config.steps:
        if not state.checkpoints:
            _fetch_encoder(config.encoder)
        used_pools = [] if config.method == "supervised" else pools
        start = _launch(Plan(config, run, truth, used_pools, held_out), record, workers)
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
    short_sides = np.minimum(labeled.index["width"].to_numpy(), labeled.index["height"].to_numpy())
    return config.fitted(sum(map(len, pools)) or len(labeled), int(np.median(short_sides)))


def _fetch_encoder(name: str) -> None:
    try:
        fetch_pretrained(ENCODERS[name])
    except OSError as error:
        raise UserError(
            f"Cannot get the weights of {name} (timm/{ENCODERS[name].timm_name}) from huggingface.co: "
            f"{str(error).splitlines()[0]} Check the connection, or set HF_HOME to a cache that holds them."
        ) from error


def _launch(plan: Plan, record: RunRecord, workers: int | None) -> int:
    """Train to the end. Returns the step that the workers started from."""
    config = plan.config
    groups = config.batch // config.group
    if workers is None and not on_cluster():
        workers = max(1, min(local_gpus(), groups))
    with ExitStack() as stack:
        display = _Display(config, stack)
        if workers == 1 and not on_cluster():
            from ..pipeline.hardware import Worker
            from ..pipeline.loop import Training

            record.save(plan.run)
            Training(plan, Worker(), display.show).run()
        else:
            session = stack.enter_context(connect(workers))
            from .ray_train import fit

            workers = workers or max(1, min(sum(node.gpus for node in session.nodes()), groups))
            share = session.share(workers, wants_gpu=True)
            record.save(plan.run)
            fit(plan, session, workers, share, display.show)
    return display.start


class _Display:
    def __init__(self, config: Fitted, stack: ExitStack) -> None:
        self._config, self._stack = config, stack
        self._bar: Bar | None = None
        self.start = 0

    def show(self, event: Event) -> None:
        config, content = self._config, event.content
        if event.kind == "start":
            self.start = content["step"]
            burn_in = f", the first {config.burn_in} on labels alone" if config.burn_in else ""
            note(
                f"{config.method} with {config.encoder}: {config.steps} steps{burn_in}; crop {config.crop}, batch "
                f"{config.batch}, {content['precision']} on {content['workers']} × {content['device']}."
                + (f" Continuing from step {self.start}." if self.start else "")
            )
            self._bar = self._bar or self._stack.enter_context(progress("Training", config.steps, self.start))
        elif event.kind == "step" and self._bar:
            row = content[-1]
            kept = "labels alone" if row.get("kept") is None else f"kept {row['kept']:.0%}"
            self._bar.show(row["step"], f"loss {row['loss']:.3f}, {kept}")
        elif event.kind == "val":
            note(f"Step {content[0].step}: mIoU " + ", ".join(f"{s.score:.2f} ({s.role})" for s in content))
        elif event.kind == "warning":
            warn(content)
