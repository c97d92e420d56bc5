"""`ray_data.py MODEL POOL OUT`: labelling as a plain Ray Data pipeline, with Labelmill's own network and encoders."""

import json
import sys
from typing import Any

import numpy as np
from labelmill.jobs.cluster import connect
from labelmill.pipeline.config import Config
from labelmill.pipeline.model_files import ModelFile

ACTORS = 2


class Labeling:
    def __init__(self, model: ModelFile, out: str) -> None:
        import torch
        from labelmill.pipeline.hardware import Worker
        from labelmill.pipeline.networks import load_predictor

        torch.set_num_threads(1)
        self.classes, self.out, self.config = model.card.classes, out, Config()
        self.predictor = load_predictor(model, self.config, Worker.alone("cpu"))

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Returns the samples for the tars, and writes the batch's two tables of statistics."""
        from labelmill.pipeline.segmentation.records import record
        from labelmill.storage.documents import write_table
        from labelmill.storage.index import Row
        from labelmill.storage.location import Location
        from labelmill.storage.statistics import named, statistics_table

        keys = batch["__key__"].tolist()
        records = [
            record(prediction, None, self.classes, self.config) for prediction in self.predictor(list(batch["jpg"]))
        ]
        rows = [named(own.statistics, Row(key, key, 42, 42, 0, {})) for key, own in zip(keys, records, strict=True)]
        for kind in rows[0]:
            write_table(Location.of(f"{self.out}/stats/{kind}/{keys[0]}.parquet"), statistics_table(kind, rows))
        parts = {f"{p}.png": np.array([own.members[p] for own in records], object) for p in ("mask", "confidence")}
        return {"__key__": batch["__key__"]} | parts


if __name__ == "__main__":
    from labelmill.storage.location import Location

    model, pool, out = sys.argv[1:]
    with connect(2 * ACTORS):  # actors that hold every CPU would leave none for reading and writing
        import ray.data

        tars = [f"{pool}/shards/{file.name}" for file in Location.of(f"{pool}/shards").files()]
        ray.data.read_webdataset(tars).map_batches(
            Labeling,
            fn_constructor_args=(ModelFile.open(model), out),
            batch_size=1000,
            num_cpus=1,
            compute=ray.data.ActorPoolStrategy(size=ACTORS),
        ).write_webdataset(f"{out}/shards", encoder=None)
    from labelmill.storage.documents import read_table

    tables = Location.of(f"{out}/stats/images")
    print(json.dumps({"images": sum(len(read_table(tables / file.name, ["key"])) for file in tables.files())}))
