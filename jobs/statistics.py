"""`labelmill stats`."""

from ..pipeline.statistics import COLUMNS, summarise
from ..storage.documents import notes_of, read_table
from ..storage.errors import UserError
from ..storage.labels import LabelsRecord, read_markers, statistics_file
from ..storage.location import Location, Where
from .console import Result, warn


def stats(labels: Where, *, threshold: float = 0.95) -> Result:
    """Class shares, confidence, entropy, and the share of pixels that `threshold` keeps."""
    root = Location.of(labels)
    job = LabelsRecord.find(root)
    if job is None:
        raise UserError(f"{root} holds no labels. Give the output of `labelmill label`.")
    markers = read_markers(root, job, columns=["width"])
    images, skipped = sum(map(len, markers.values())), sum(len(notes_of(m)["skipped"]) for m in markers.values())
    if images + skipped < job.pool_images:
        warn(f"Only {images} of the pool's {job.pool_images} images are labelled so far.")
    tables = (read_table(statistics_file(root, "classes", number), COLUMNS) for number in markers)
    return {"images": images, "skipped": skipped} | summarise(tables, job.classes, threshold)
