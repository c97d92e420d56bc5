"""A run's metrics, as Parquet and as TensorBoard events."""

import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch.utils.tensorboard import SummaryWriter

from ..storage.documents import write_table
from ..storage.location import Location


class MetricLog:
    """Rows become Parquet at each checkpoint, so the files never hold a step twice."""

    def __init__(self, run: Location, start: int) -> None:
        self._run = run
        self._rows: dict[str, list[dict[str, Any]]] = {"train": [], "val": []}
        # What an earlier attempt logged past its checkpoint.
        (run / "metrics").clear(lambda name: Path(name).stem.isdecimal() and int(Path(name).stem) > start)
        self._scratch = None if run.is_local else tempfile.TemporaryDirectory()
        self._events = Path(self._scratch.name if self._scratch else (run / "tensorboard").url)
        self._board = SummaryWriter(str(self._events), purge_step=start + 1, flush_secs=30)

    def add_train(self, row: dict[str, Any]) -> None:
        self._rows["train"].append(row)
        for name, value in row.items():
            if name != "step" and value is not None:
                self._board.add_scalar(f"train/{name}", value, row["step"])

    def add_val(self, step: int, role: str, scores: dict[str, Any]) -> None:
        self._rows["val"].append({"step": step, "role": role} | scores)
        for name, value in scores.items():
            if isinstance(value, float):
                self._board.add_scalar(f"val_{role}/{name}", value, step)

    def flush(self, step: int, by_class: list[dict[str, Any]]) -> None:
        for kind, rows in (self._rows | {"classes": by_class}).items():
            if rows:
                table = pa.Table.from_pylist(rows)
                fields = [f.with_type(pa.float64()) if pa.types.is_null(f.type) else f for f in table.schema]
                write_table(self._run / f"metrics/{kind}/{step:09d}.parquet", table.cast(pa.schema(fields)))
                rows.clear()
        self._board.flush()
        for file in self._events.iterdir() if self._scratch else ():
            (self._run / "tensorboard" / file.name).write(file.read_bytes())

    def close(self) -> None:
        self._board.close()
        if self._scratch:
            self._scratch.cleanup()
