"""The sections on confidence and accuracy, which a run and a labelled pool share."""

from typing import Any

import numpy as np

from ...pipeline.trust import Judged, at_least, reliability
from ...storage.exports import TINTS
from . import Section, charts

MOST_DRAWN = 8  # classes in one chart


def colour(class_id: int) -> str:
    """As in the overlays."""
    return "#" + TINTS[3 * class_id : 3 * class_id + 3].hex()


def commonest(pixels: np.ndarray) -> list[int]:
    return [number for number in np.argsort(-pixels)[:MOST_DRAWN].tolist() if pixels[number]]


def confidence_sections(classes: list[str], judged: Judged | None, pool: np.ndarray | None) -> list[Section]:
    """`pool` is the (K, BINS) histograms of a labelled pool."""
    counts: dict[str, Any] = {} if pool is None else {"pool": pool}
    if judged:
        counts["judged"], counts["correct"] = judged.by_class(len(classes))
    kept = {name: at_least(histograms) for name, histograms in counts.items()}
    slider = {
        "all": {name: own.sum(0).tolist() for name, own in kept.items()},
        "classes": [{"name": name} | {k: own[n].tolist() for k, own in kept.items()} for n, name in enumerate(classes)],
    }
    text = (
        "Coverage is the share of predicted pixels that reach the threshold. Precision is how many of those are right."
    )
    sections = [Section("Choosing a threshold", text, slider=slider)]
    if judged:
        pixels, right = counts["judged"], counts["correct"]
        drawn = commonest(pixels.sum(1))
        curves = {classes[n]: reliability(pixels[n], right[n], 10) for n in drawn}
        figures = [
            charts.reliability("All pixels", {"": reliability(pixels.sum(0), right.sum(0))}, [charts.BLUE]),
            charts.reliability("The commonest predicted classes", curves, [colour(n) for n in drawn]),
        ]
        text = "On the validation set. Below the dashed line, the model is surer than it should be."
        sections.append(Section("Does confidence mean accuracy?", text, figures))
    return sections
