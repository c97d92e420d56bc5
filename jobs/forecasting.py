"""A sweep's result, from whichever of its runs have finished."""

import math
from typing import Any

import numpy as np

from ..pipeline import scaling
from ..storage.location import Location
from ..storage.sweeps import SweepRecord
from .console import Result
from .run_results import finished_run, last_score, score_of

FACTORS = (2, 4, 10)  # times the largest size, that are forecast


def finished_runs(root: Location, record: SweepRecord) -> dict[tuple[int, int], Result]:
    """By size and seed."""
    places = {(size, seed): root / SweepRecord.folder(size, seed) for size in record.sizes for seed in record.seeds}
    return {key: run for key, folder in places.items() if (run := finished_run(folder / "run"))}


def scores_of(runs: dict[tuple[int, int], Result]) -> dict[int, list[float]]:
    """The last weights' scores. The best of several validations would favour the noisiest run."""
    scores: dict[int, list[float]] = {}
    for (size, _), run in runs.items():
        scores.setdefault(size, []).append(last_score(run))
    return scores


def describe_sweep(root: Location, record: SweepRecord) -> Result:
    runs = finished_runs(root, record)
    scores, planned = scores_of(runs), len(record.sizes) * len(record.seeds)
    result: Result = {
        "location": root.url,
        "task": record.task,
        "runs": {"done": len(runs), "of": planned},
        "forecast": None,
    }
    key, title = score_of(result)
    if 0 not in scores or len(scores) < 2:
        return result | {"finding": "Too few runs have finished to compare any."}
    hours = {size: np.mean([r["device_seconds"] for (s, _), r in runs.items() if s == size]) / 3600 for size in scores}
    largest, (noise, freedom), rows = max(scores), scaling.seed_noise(scores), []
    for size, own in scores.items():
        gain = (
            scaling.measured_gain(scores, size) if freedom and size else (np.mean(own) - np.mean(scores[0]), None, None)
        )
        rows.append({"size": size, "seeds": len(own), key: float(np.mean(own))} | _named("gain", gain))
        rows[-1]["device_hours"] = float(hours[size])
    result |= {"sizes": rows, "seed_noise": noise if freedom else None}
    result["validated_on"] = next((run["validated_on"] for run in runs.values() if run.get("validated_on")), None)
    result["device_hours"] = sum(run["device_seconds"] for run in runs.values()) / 3600
    if freedom and len(scores) > scaling.LEAST_SIZES:
        predicted, measured = scaling.interval(scaling.predicted_largest(scores)), rows[-1][key]
        result["self_test"] = {"size": largest, **_named("predicted", predicted), "measured": measured}
        result["self_test"]["passed"] = predicted.low <= measured <= predicted.high
    run = next(run for (size, _), run in runs.items() if size == largest)
    if reason := scaling.objection(scores):
        return result | {"finding": reason}
    if (drawn := (run["steps"] - run["config"]["burn_in"]) * run["batch"]) < largest:
        return result | {
            "finding": f"A run draws only {drawn:,} pool images, so larger pools look alike. Raise --steps."
        }

    law = scaling.Law.fit(scores)
    result["forecast"] = []
    for size in (largest * factor for factor in FACTORS):
        grown = run["steps"] * size / largest if record.defining["--equal-epochs"] else run["steps"]
        steps = math.ceil(max(grown, size / run["batch"] + run["config"]["burn_in"]))  # enough to see each image
        more = scaling.interval(law.gain(size) - law.gain(largest))
        row = {"size": size} | _named("gain", scaling.interval(law.gain(size))) | _named("more", more)
        result["forecast"].append(row | {"steps": steps, "device_hours": float(hours[largest]) * steps / run["steps"]})
    row = result["forecast"][-1]
    finding = (
        "{size:,} pool images add {gain:.1f} {title} ({gain_low:.1f} to {gain_high:.1f}). ".format(
            **rows[-1], title=title
        )
        + "{size:,} would add {more:.1f} more ({more_low:.1f} to {more_high:.1f}), ".format_map(row)
        + f"for {row['device_hours']:.2g} device-hours a run."
    )
    return result | {"finding": finding}


def _named(name: str, estimate: tuple[Any, ...]) -> Result:
    values = (None if value is None else float(value) for value in estimate)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
