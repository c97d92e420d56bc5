"""`labelmill train`: one run, with its baseline if that is asked for, or rounds of offline self-training."""

import time
from collections.abc import Sequence

from ..pipeline.config import Config
from ..pipeline.fitting import encoder_of
from ..pipeline.model_files import ModelFile
from ..pipeline.sampling import check_workers
from ..storage.dataset import Manifest
from ..storage.errors import UserError
from ..storage.location import Location, Where
from ..storage.runs import BASELINE
from .cluster import check_worker_count
from .console import Result, note, timing, warn
from .inputs import Inputs
from .launching import labels_alone, train_run
from .run_results import describe_gain
from .self_training import self_train
from .settings import Settings, read_training


def train(
    recipe: Where | None = None,
    *,
    labeled: Where,
    unlabeled: Where | Sequence[Where] = (),
    val: Where | None = None,
    out: Where,
    steps: int | None = None,
    teacher: Where | None = None,
    init: Where | None = None,
    baseline: bool = False,
    rounds: int | None = None,
    stable: float | None = None,
    workers: int | None = None,
    settings: Settings | None = None,
) -> Result:
    """Train a student and its EMA teacher. Running it again continues from the latest checkpoint."""
    began, run = time.monotonic(), Location.of(out)
    asked = read_training(recipe, settings, steps)
    is_offline = rounds is not None or stable is not None
    labeling = {key: asked[key] for key in Config.keys("label") if is_offline and key in asked}
    asked = {key: value for key, value in asked.items() if key not in labeling or key in Config.keys("train")}
    check_worker_count(workers)
    early = Config.parse(asked, "train")  # a slip in a setting is told before any data is read
    check_workers(early.batch, early.group, workers or 1, early.labeled_ratio)
    if early.encoder and init is None:
        encoder_of(early)
    inputs = Inputs.open(labeled, unlabeled, val)
    inputs.init = None if init is None else ModelFile.open(init)
    inputs.teacher = None if teacher is None else _open_teacher(teacher)
    if baseline and not (inputs.val and inputs.pools):
        raise UserError("--baseline scores the run against one on labels alone. Give --unlabeled and --val.")
    if is_offline:
        result = self_train(inputs, early, labeling, run, 1 if rounds is None else rounds, stable, workers)
    else:
        config = inputs.fit(early)
        if baseline and config.method == "supervised":
            raise UserError("With method=supervised the run is its own baseline. Leave out --baseline or the method.")
        result = train_run(inputs, config, run, workers)
        if baseline:
            note("Training the baseline, on labels alone.")
            result |= describe_gain(result, train_run(*labels_alone(inputs, config), run / BASELINE, workers))
    if "gain" in result and result["gain"]["best"] <= 0:
        warn("The pool did not help in this run: labels alone scored as well or better.")
    return result | timing(began)


def _open_teacher(where: Where) -> ModelFile:
    if not Location.of(where).is_file() and Manifest.find(Location.of(where)):
        raise UserError(f"--teacher {where} is a data set. To learn from stored labels, give them as --unlabeled.")
    return ModelFile.open(where)
