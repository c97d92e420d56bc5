"""`labelmill stats`."""

from ..pipeline.statistics import COLUMNS, summarise
from ..storage.ahead import map_ahead
from ..storage.documents import read_table
from ..storage.errors import UserError
from ..storage.labels import Finished, LabelsRecord, statistics_file
from ..storage.location import Location, Where
from .console import Result, warn


def stats(labels: Where, *, threshold: float = 0.95) -> Result:
    """Class shares, confidence, entropy, and the share of pixels that `threshold` keeps."""
    root = Location.of(labels)
    job = LabelsRecord.find(root)
    if job is None:
        raise UserError(f"{root} holds no labels. Give the output of `labelmill label`.")
    finished = Finished.read(root, job)
    if not finished.is_complete:
        warn(f"Only {finished.images} of the pool's {job.pool_images} images are labelled so far.")
    files = (root / statistics_file("classes", number) for number in finished.notes)
    tables = map_ahead(lambda file: read_table(file, COLUMNS), files, threads=4)
    return {"images": finished.images, "skipped": len(finished.skipped)} | summarise(tables, job.classes, threshold)
