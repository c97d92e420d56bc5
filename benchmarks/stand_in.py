"""`stand_in.py MODEL POOL LABELS WORKERS`: labelling with a network that only waits, as a host waits for its GPU."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from labelmill.jobs import labeling
from labelmill.jobs.cluster import connect

SECONDS_PER_IMAGE = 0.04


def make_labeler(*arguments: Any) -> Any:
    from labelmill.pipeline.predictor import Predictor
    from labelmill.pipeline.segmentation.predict import Prediction
    from labelmill.pipeline.workers import Labeler

    class Waiting(Predictor):
        def __init__(self) -> None:
            pass

        def batch_size(self, height: int, width: int) -> int:
            return 8

        def __call__(self, images: Sequence[np.ndarray]) -> list[Prediction]:
            time.sleep(SECONDS_PER_IMAGE * len(images))
            kinds = (np.uint8, np.int16, np.float16)
            return [
                Prediction(*(np.ones(image.shape[:2], kind) for kind in kinds), np.ones(32), np.ones(144))
                for image in images
            ]

    labeler = Labeler(*arguments)
    labeler.predictor = Waiting()
    return labeler


if __name__ == "__main__":
    model, pool, labels, workers = *sys.argv[1:4], int(sys.argv[4])
    finished, run_units = [], labeling.run_units

    def timed(*arguments: Any) -> Any:
        for unit, outcome in run_units(*arguments):
            finished.append((time.monotonic(), unit.images))
            yield unit, outcome

    labeling.make_labeler, labeling.run_units = make_labeler, timed
    with connect(workers):  # so that one worker is an actor too
        result = labeling.label(model, pool, labels, workers=workers, limit=None if workers > 1 else 800)
    # The steady rate: from the moment when as many shards were done as there are actors, to the end.
    seconds, images = finished[-1][0] - finished[workers - 1][0], sum(images for _, images in finished[workers:])
    print(
        json.dumps(
            {"workers": workers, "per_second": round(images / seconds, 1), "with_start": result["images_per_second"]}
        )
    )
