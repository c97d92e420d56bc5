"""The sections on confidence and accuracy, which a run and a labelled pool share."""

from typing import Any

import numpy as np

from ...pipeline.trust import Judged, at_least, reliability
from ...storage.pictures import tint
from ...storage.tasks import Kind
from . import MOST_ROWS, Section, charts

MOST_DRAWN = 8  # classes in one chart


def commonest(pixels: np.ndarray) -> list[int]:
    return [number for number in np.argsort(-pixels)[:MOST_DRAWN].tolist() if pixels[number]]


def confidence_sections(
    kind: Kind, classes: list[str], judged: Judged | None, pool: np.ndarray | None
) -> list[Section]:
    """`pool` is the (K, BINS) histograms of a labelled pool."""
    counts: dict[str, Any] = {} if pool is None else {"pool": pool}
    if judged:
        counts["judged"], counts["correct"] = judged.by_class(len(classes))
    kept = {name: at_least(histograms) for name, histograms in counts.items()}
    slider = {
        "units": kind.units,
        "threshold": round(100 * kind.threshold),
        "all": {name: own.sum(0).tolist() for name, own in kept.items()},
        "classes": [
            {"name": name} | {k: own[n].tolist() for k, own in kept.items()}
            for n, name in enumerate(classes[:MOST_ROWS])
        ],
    }
    text = f"Coverage is the share of predicted {kind.units} that reach the threshold. "
    text += "Precision is how many of those are right."
    has_any = all(own.any() for name, own in kept.items() if name != "correct")
    sections = [Section("Choosing a threshold", text, slider=slider)] if has_any else []
    if judged and counts["judged"].any():
        pixels, right = counts["judged"], counts["correct"]
        drawn = commonest(pixels.sum(1))
        curves = {classes[n]: reliability(pixels[n], right[n], 10) for n in drawn}
        figures = [
            charts.reliability(f"All {kind.units}", {"": reliability(pixels.sum(0), right.sum(0))}, [charts.BLUE]),
            charts.reliability("The commonest predicted classes", curves, [tint(n) for n in drawn]),
        ]
        text = "On the validation set. Below the dashed line, the model is surer than it should be."
        sections.append(Section("Does confidence mean accuracy?", text, figures))
    return sections
