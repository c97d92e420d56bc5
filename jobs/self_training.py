"""`train --rounds`: offline self-training, ST and ST++. Every stage is a `train` or a `label`, so each one resumes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..pipeline.class_shares import FREE_DRIFT, LEAST_SHARE
from ..pipeline.config import Config
from ..pipeline.fitting import Fitted
from ..pipeline.model_files import ModelFile
from ..pipeline.stability import stabilities
from ..storage.claims import claimed
from ..storage.dataset import Dataset, Manifest
from ..storage.documents import read_table, require_empty, require_same, write_table
from ..storage.errors import UserError, listed
from ..storage.index import Row
from ..storage.location import Location
from ..storage.runs import BEST, LAST, Rounds, snapshot_file
from ..storage.selections import write_selection
from .console import Result, note, warn
from .dispatch import run_units
from .inputs import Inputs
from .labeling import label
from .launching import labels_alone, train_run
from .run_results import describe_rounds
from .work import Work

SNAPSHOTS = 3
VIEWS = {"scales": [1.0, 1.5]}  # that the stored labels average, where no setting says otherwise


def self_train(
    inputs: Inputs,
    asked: Config,
    labeling: dict[str, Any],
    root: Location,
    rounds: int,
    stable: float | None,
    workers: int | None,
) -> Result:
    """Round 0 is on labels alone. Each later one starts afresh, on the pool as the round before labels it."""
    if rounds < 1 or (stable is not None and not 0 < stable < 1):
        raise UserError("--rounds takes 1 or more, and --stable a share between 0 and 1, such as 0.5.")
    if not inputs.pools or inputs.teacher:
        raise UserError("--rounds needs --unlabeled, and trains its own teachers, so it takes no --teacher.")
    if asked.method not in (None, "self-training"):
        raise UserError(f"--rounds trains with method=self-training, not {asked.method}. Add that with --set.")
    kind = inputs.labeled.manifest.kind
    if stable and not kind.has_masks:
        raise UserError(f"--stable compares masks, which {inputs.task} has none of. Use --rounds alone.")
    config = inputs.fit(
        asked.model_copy(update={"method": "self-training"} | ({"snapshots": SNAPSHOTS} if stable else {}))
    )
    views = Config.parse(labeling := (VIEWS if inputs.task == "segmentation" else {}) | labeling, "label")
    views.views(inputs.card(config))
    if stable and (config.steps < SNAPSHOTS or min(map(len, inputs.pools)) * stable < 1):
        raise UserError(
            f"--stable {stable:g} needs {SNAPSHOTS} steps or more, and leaves no image of a pool this small."
        )
    if config.threshold and not views.confidence_scale:
        raise UserError("A threshold needs the confidence maps that confidence_scale=0 leaves out. Drop one of them.")

    defining = inputs.pins() | config.defining("train") | views.defining("label") | {"--stable": stable}
    with claimed(root):
        if not (saved := Rounds.find(root)):
            require_empty(root, "run")
        elif (root / Rounds.run(0) / LAST).is_file():
            require_same(root, saved.defining, defining)
        done = describe_rounds(root, saved).get("rounds", []) if saved else []
        record = Rounds(task=inputs.task, defining=defining, rounds=max(rounds, len(done) - 1))
        record.save(root)
        stages = _Stages(inputs, config, labeling, workers)
        note("Round 0: training on labels alone.")
        train_run(*labels_alone(inputs, config), root / Rounds.run(0), workers)
        for number in range(1, record.rounds + 1):
            note(f"Round {number}: labelling the pool, and training again.")
            teacher, folder = root / Rounds.run(number - 1), (root / Rounds.run(number)).parent
            labels = stages.stable_first(teacher, folder, stable) if stable else stages.all_at_once(teacher, folder)
            stages.check_drift(labels, number)
            stages.retrain(labels, root / Rounds.run(number))
        result = describe_rounds(root, record)
        best, last = root / Rounds.run(result["best_round"]), root / Rounds.run(record.rounds) / LAST
        for name, model in {BEST: ModelFile.open(best), LAST: ModelFile.open(last)}.items():
            with (root / name).writing() as path, path.open("wb") as sink:
                sink.writelines(model.location.blocks())
            if reference := model.reference:
                reference.save(root, model.digest)
    return result


@dataclass
class _Stages:
    inputs: Inputs
    config: Fitted
    labeling: dict[str, Any]
    workers: int | None
    first_shares: np.ndarray | None = None

    def all_at_once(self, teacher: Location, folder: Location) -> list[list[Dataset]]:
        """ST. Returns the labels of each pool."""
        return [[self._label(teacher, pool, folder / f"pool-{n}/labels")] for n, pool in enumerate(self.inputs.pools)]

    def stable_first(self, teacher: Location, folder: Location, share: float) -> list[list[Dataset]]:
        """ST++: the teacher labels the most stable images, and a student of those labels the others."""
        labels, rests = [], []
        for number, pool in enumerate(self.inputs.pools):
            own = folder / f"pool-{number}"
            scores = self._stability(teacher, pool, own)
            order = np.argsort(-pool.by_unit(scores), kind="stable")
            order = order[scores[order] >= 0]
            cut = max(1, int(share * len(order)))
            first, rest = (
                write_selection(pool, rows, own / name, pool.manifest.kind.inputs, {"--stable": share})
                for name, rows in zip(("stable", "rest"), np.split(order, [cut]), strict=True)
            )
            labels.append([self._label(teacher, first, own / "stable-labels")])
            rests.append(rest)
        self.retrain(labels, folder / "stable-run")
        for own, rest in zip(labels, rests, strict=True):
            if len(rest):
                own.append(self._label(folder / "stable-run", rest, rest.location.parent / "rest-labels"))
        return labels

    def check_drift(self, labels: list[list[Dataset]], number: int) -> None:
        shares = np.average(
            [part.manifest.shares for own in labels for part in own], 0, [len(part) for own in labels for part in own]
        )
        self.first_shares = shares if self.first_shares is None else self.first_shares
        moved = np.flatnonzero(
            abs(np.log((shares + LEAST_SHARE) / (self.first_shares + LEAST_SHARE))) > np.log(FREE_DRIFT)
        )
        if len(moved):
            names = listed(self.inputs.labeled.manifest.classes[class_id] for class_id in moved)
            warn(f"In round {number}, the share of {names} has halved or doubled since round 1. More may do harm.")

    def retrain(self, labels: list[list[Dataset]], run: Location) -> None:
        weights = self.config.pool_weights and [
            weight * len(part) / sum(map(len, own))
            for weight, own in zip(self.config.pool_weights, labels, strict=True)
            for part in own
        ]
        inputs = replace(self.inputs, pools=[part for own in labels for part in own])
        train_run(inputs, self.config.model_copy(update={"pool_weights": weights}), run, self.workers)

    def _label(self, model: Location, pool: Dataset, out: Location, **changes: Any) -> Dataset:
        label(model, pool.location, out, workers=self.workers, settings=self.labeling | changes)
        return Dataset.open(out)

    def _stability(self, teacher: Location, pool: Dataset, folder: Location) -> np.ndarray:
        """For each of the pool's rows; -1 for an image that could not be read."""
        file = folder / "stability.parquet"
        if not file.is_file():
            plain = {"scales": [1.0], "flip": False, "confidence_scale": 0}
            snapshots = [
                self._label(teacher / snapshot_file(step), pool, folder / f"snapshot-{step}", **plain)
                for step in self.config.snapshot_steps
            ]
            names = pa.concat_tables(pool.tables(["name"]))
            write_table(file, names.append_column("stability", pa.array(_compare(pool, snapshots))))
        return read_table(file, ["stability"])["stability"].to_numpy()


def _compare(pool: Dataset, snapshots: list[Dataset]) -> np.ndarray:
    places = np.stack([labels.rows_named_as(pool) for labels in snapshots])
    known, scores = np.flatnonzero((places >= 0).all(0)), np.full(len(pool), -1.0)

    def masks(rows: np.ndarray) -> list[tuple[Location, list[Row]]]:
        wanted = places[:, rows].tolist()
        found = (dict(labels.rows(own, ["mask"])) for labels, own in zip(snapshots, wanted, strict=True))
        return [(s.location, [by[n] for n in own]) for s, by, own in zip(snapshots, found, wanted, strict=True)]

    units = [rows for rows in np.split(known, np.searchsorted(known, pool.starts[1:-1])) if len(rows)]
    work = Work("Ranking by stability", lambda: stabilities, units, len, [snapshots[0].location / Manifest.FILE], masks)
    for rows, outcome in run_units(work, None):
        scores[rows] = outcome
    return scores
