"""The report on a labelled pool."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image

from ...pipeline.labelled_pool import LabelledPool
from ...storage.dataset import Dataset
from ...storage.errors import UserError, listed
from ...storage.exports import overlay
from ...storage.images import decode_image, decode_plane
from ...storage.index import Row, read_samples
from ...storage.location import Location
from ...storage.runs import RunRecord, RunState
from ...storage.statistics import BINS, matrix
from ..console import Result
from ..inspection import inspect
from ..statistics import describe_pool, judged_for
from . import Finding, Page, Picture, Section, Table
from .confidence import colour, confidence_sections
from .of_run import training_sections

THRESHOLD, PRECISION = 0.95, 0.95
PICTURES = 6  # in a gallery
SIDE = 360


def labels_page(pool: LabelledPool) -> Page:
    job, judged = pool.finished.job, found if not isinstance(found := judged_for(pool), str) else None
    result = describe_pool(pool, THRESHOLD, PRECISION if judged else None, similar=True)
    page = Page("Report on model-made labels", pool.finished.root.url, _figures(result), _findings(result))
    histograms = np.zeros((len(job.classes), BINS), np.int64)
    for (table,) in pool.finished.tables(("classes", ["class_id", "histogram"])):
        np.add.at(histograms, table["class_id"].to_numpy(), matrix(table, "histogram"))
    columns = {
        "class": ("Class", "{}"),
        "images": ("Images", "{:,}"),
        "percent": ("Of the pixels", "{:.2f}%"),
        "confidence_percent": ("Mean confidence", "{:.1f}%"),
        "kept_percent": (f"Kept at {THRESHOLD}", "{:.1f}%"),
        "precision": (f"Held-out precision at {THRESHOLD}", "{:.1f}%"),
        "own_threshold": (f"Threshold for {PRECISION:.0%} precision", "{:.2f}"),
        "own_coverage": ("Its coverage", "{:.1f}%"),
    }
    table = Table(columns, result["classes"], [colour(number) for number in range(len(job.classes))])
    text = "A class has no threshold where the validation set cannot vouch for any." if judged else ""
    page.sections = [*confidence_sections(job.classes, judged, histograms), Section("Classes", text, table=table)]
    page.sections += _galleries(pool)
    run = Location(job.model).parent
    if (state := RunState.find(run)) and state.reference == job.model_digest and RunRecord.find(run):
        page.sections += training_sections(run, inspect(run))
    return page


def _figures(result: Result) -> list[tuple[str, str]]:
    figures = [(f"{result['images']:,}", "images labelled")]
    if result["estimated_accuracy"] is not None:
        doubt = ", which does not hold" if result["unlike_validation"] else ""
        figures.append((f"{result['estimated_accuracy']:.1f}%", f"estimated accuracy{doubt}"))
    figures.append((f"{result['confidence_percent']:.1f}%", "mean confidence"))
    return [*figures, (f"{result['kept_percent']:.1f}%", f"of pixels reach {THRESHOLD}")]


def _findings(result: Result) -> list[Finding]:
    findings = []
    if result["estimated_accuracy"] is not None:
        low, high = result["estimated_accuracy_interval"].values()
        findings.append(
            f"About {result['estimated_accuracy']:.1f}% of the pool's pixels are labelled right ({low:.1f} to "
            f"{high:.1f}), judging by {result['validation_images']:,} validation images."
        )
    if result.get("precision") is not None:
        findings.append(
            f"A threshold of {THRESHOLD} keeps {result['kept_percent']:.0f}% of the pool's pixels. On the validation "
            f"set, {result['precision']:.1f}% of such pixels are right."
        )
    if result["duplicates"]:
        findings.append(
            f"Near-duplicates of other images: {result['duplicates']:,}. `select --dedupe` leaves them out."
        )
    if far := result.get("far_from_labeled"):
        findings.append(
            f"Far from the labelled images (up to 256 of them): {far / result['images']:.0%} of the pool, where about "
            "5% is usual. `select --by odd` lists those images."
        )
    warnings = list(result["caveats"])
    if weak := [
        row["class"] for row in result["classes"] if row.get("precision") is not None and row["precision"] < 80
    ]:
        warnings.append(f"Even at {THRESHOLD}, over a fifth of the pixels are wrong in: {listed(weak, 10)}.")
    if absent := [row["class"] for row in result["classes"] if not row["images"]]:
        warnings.append(f"No pixel of the pool was labelled as: {listed(absent, 10)}.")
    if result["skipped"]:
        warnings.append(f"{result['skipped']:,} corrupt images were skipped. `inspect` lists them.")
    return [*map(Finding, findings), *(Finding(text, True) for text in warnings)]


def _galleries(pool: LabelledPool) -> list[Section]:
    dataset, confidence = pool.finished.dataset, pool.confidence

    def gallery(title: str, text: str, rows: np.ndarray, caption: Callable[[int], str], left: str = "") -> Section:
        found = dict(dataset.rows(chosen := rows[:PICTURES].tolist(), ["image", "mask", *([left] if left else [])]))
        return Section(title, text, pictures=[_picture(dataset, found[row], caption(row), left) for row in chosen])

    def sureness(row: int) -> str:
        return f"mean confidence {confidence[row]:.0%}"

    sections = [
        gallery("The surest images", "Each beside its model-made labels.", np.argsort(-confidence), sureness),
        gallery("The least sure", "", np.argsort(confidence), sureness),
    ]
    if (distance := pool.distance) is not None:
        text = "The farthest from the labelled set. Up to a distance of 1 is usual."
        sections.append(gallery("The oddest", text, np.argsort(-distance), lambda row: f"distance {distance[row]:.2f}"))
    if "truth" in dataset.manifest.parts:
        doubt, text = pool.disagreement(), "The given mask on the left, and the model's on the right."
        rows = np.argsort(-doubt)
        sections.append(gallery("Likely label errors", text, rows, lambda row: f"score {doubt[row]:.2f}", "truth"))
    return sections


def _picture(dataset: Dataset, row: Row, caption: str, left: str) -> Picture:
    try:
        (sample,) = read_samples(dataset.location, [row])
    except UserError as error:  # the labels only point to the pool, which may have gone
        return Picture(b"", row.name, str(error))
    image = decode_image(sample.parts["image"])
    image.thumbnail((SIDE, SIDE))
    pair, sink = Image.new("RGB", (2 * image.width, image.height)), io.BytesIO()
    for number, part in enumerate((left, "mask")):
        mask = part and decode_plane(sample.parts[part]).resize(image.size, Image.Resampling.NEAREST)
        pair.paste(overlay(image, np.asarray(mask)) if mask else image, (number * image.width, 0))
    pair.save(sink, "JPEG", quality=85)
    return Picture(sink.getvalue(), row.name, caption)
