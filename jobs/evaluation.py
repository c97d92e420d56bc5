"""`labelmill eval`."""

import time
from functools import partial

from ..pipeline.config import Config
from ..pipeline.model_files import ModelFile, require_truth
from ..storage.dataset import Dataset, Manifest
from ..storage.errors import check_bad_share
from ..storage.location import Where
from .cluster import check_worker_count
from .console import Result, skipped_fields, timing, warn
from .dispatch import run_units
from .settings import Settings, read_settings
from .work import Work

UNIT_IMAGES = 128


def eval(model: Where, dataset: Where, *, workers: int | None = None, settings: Settings | None = None) -> Result:
    """Score a model on a labelled data set, each image once and at its own size."""
    began = time.monotonic()
    check_worker_count(workers)
    config = Config.parse(read_settings(settings), "eval")
    file, truth = ModelFile.open(model), Dataset.open(dataset)
    config.views(file.card)
    require_truth(truth, file.card.task, file.card.classes, str(file.location))
    if truth.manifest.model:
        warn(f"{truth.location} holds a model's labels, so these scores are agreement with it, and not accuracy.")
    from ..pipeline.inference import Tally
    from ..pipeline.tasks import TASKS
    from ..pipeline.workers import Evaluator

    size = min(UNIT_IMAGES, -(-len(truth) // (workers or 4)))
    units = [range(start, min(start + size, len(truth))) for start in range(0, len(truth), size)]
    make, tally = partial(Evaluator, file, config.for_images(len(truth)), truth), Tally()
    work = Work("Evaluating", make, units, len, [file.location, truth.location / Manifest.FILE], network=config)
    for _, outcome in run_units(work, workers):
        tally += outcome
    check_bad_share(tally.skipped, len(truth), config.max_bad)
    result = {"model": file.location.url, "role": file.card.role, "step": file.card.step, "images": tally.images}
    result["against"] = "model-made labels" if truth.manifest.model else None
    scores = TASKS[file.card.task].scores(tally.total, file.card.classes)
    return result | skipped_fields(tally.skipped) | scores | timing(began, tally.images)
