"""What a run has come to, from what it stored."""

import numpy as np
import pyarrow as pa

from ..storage.ahead import map_ahead
from ..storage.documents import read_table
from ..storage.location import Location
from ..storage.runs import Rounds, RunRecord, RunState
from ..storage.tasks import KINDS
from .console import Result, skipped_fields


def describe_run(root: Location, run: RunRecord, state: RunState) -> Result:
    best, key = state.best, KINDS[run.task].score[0]
    return {
        "location": root.url,
        "task": run.task,
        **{name: run.config[name] for name in ("method", "encoder", "crop", "batch")},
        "precision": state.precision,
        "steps": state.step,
        "planned_steps": run.config["steps"],
        "labeled_images": {"seen": state.labeled_seen, "of": run.labeled.images},
        "unlabeled_images": {"seen": state.unlabeled_seen, "of": sum(pool.images for pool in run.unlabeled)},
        **skipped_fields(state.skipped),
        f"last_{key}": {score.role: score.score for score in state.latest},
        "best": best and {"role": best.role, "step": best.step},
        **(best.scores if best else {key: None}),
        "validated_on": None if run.is_held_out else "training images",
        "training_seconds": round(state.seconds, 3),
        "device_seconds": round(state.device_seconds, 3),
        "start_seconds": round(state.start_seconds, 3),
        "config": run.config,
    }


def finished_run(root: Location) -> Result | None:
    run, state = RunRecord.find(root), RunState.find(root)
    return describe_run(root, run, state) if run and state and state.step == run.config["steps"] else None


def describe_gain(run: Result, baseline: Result) -> Result:
    """What the pool added to the best weights' score, and to the last's."""
    key = score_of(run)[0]
    ours, theirs = ({"best": r[key], "last": last_score(r)} for r in (run, baseline))
    return {f"baseline_{key}": theirs, "gain": {name: ours[name] - theirs[name] for name in ours}}


def describe_rounds(root: Location, record: Rounds) -> Result:
    """The finished rounds. Without a validation set, the last counts as the best."""
    runs = [run for number in range(record.rounds + 1) if (run := finished_run(root / Rounds.run(number)))]
    key = KINDS[record.task].score[0]
    result: Result = {"location": root.url, "task": record.task, "planned_rounds": record.rounds}
    if runs:
        best = max(range(len(runs)), key=lambda number: (runs[number][key] or 0, number))
        rows = [{"round": n, key: run[key], "seconds": run["training_seconds"]} for n, run in enumerate(runs)]
        result |= {"rounds": rows, "steps": runs[best]["steps"], "best_round": best, key: runs[best][key]}
        result["validated_on"] = runs[best]["validated_on"]
    if len(runs) > 1 and result[key] is not None:
        result |= describe_gain(runs[-1], runs[0])  # the best of several rounds would gain by luck alone
    return result


def score_of(result: Result) -> tuple[str, str]:
    """The key and the title of its task's main score."""
    return KINDS[result["task"]].score


def last_score(run: Result) -> float:
    return max(run[f"last_{score_of(run)[0]}"].values())


def read_metrics(root: Location, kind: str, step: int) -> pa.Table | None:
    """Up to the checkpoint at `step`."""
    folder = root / f"metrics/{kind}"
    stems = {file.name.removesuffix(".parquet") for file in folder.walk()}
    files = [folder / f"{stem}.parquet" for stem in sorted(stems) if stem.isdecimal() and int(stem) <= step]
    return pa.concat_tables(map_ahead(read_table, files, root.threads), promote_options="permissive") if files else None


def describe_classes(root: Location, run: RunRecord, state: RunState) -> list[Result]:
    """Each class's score at the best step, and its share of the labels and of the last quarter's pseudo-labels."""
    rows: list[Result] = [
        {"class": name, "labeled_percent": 100 * share} for name, share in zip(run.classes, run.shares, strict=True)
    ]
    if shares := read_metrics(root, "classes", state.step):
        steps, ids, pixels = (shares[name].to_numpy() for name in ("step", "class_id", "count"))
        recent = np.bincount(ids, pixels * (steps > 0.75 * steps.max()), len(rows))
        for row, count in zip(rows, recent.tolist(), strict=True):
            row["pseudo_percent"] = 100 * count / max(1, float(recent.sum()))
    if state.best and (val := read_metrics(root, "val", state.step)):
        best = next(row for row in val.to_pylist() if (row["step"], row["role"]) == (state.best.step, state.best.role))
        for row, scores in zip(rows, best["classes"], strict=True):
            row |= {name: value for name, value in scores.items() if isinstance(value, float)}
    return rows
