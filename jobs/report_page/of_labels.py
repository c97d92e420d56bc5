"""The report on a labelled pool."""

import io
from collections.abc import Callable

import numpy as np

from ...pipeline.labelled_pool import LabelledPool
from ...storage.dataset import Dataset
from ...storage.errors import UserError, listed
from ...storage.index import Row, read_samples
from ...storage.location import Location
from ...storage.pictures import tint
from ...storage.readings import Reading
from ...storage.runs import RunRecord, RunState
from ...storage.statistics import first_kept
from ...storage.tasks import Kind
from ..console import Result
from ..inspection import inspect
from ..statistics import describe_pool, judged_for
from . import Finding, Page, Picture, Section, Table
from .confidence import confidence_sections
from .of_run import training_sections

PRECISION = 0.95
PICTURES = 6  # in a gallery
SIDE = 360
MANY_FAR = 0.1  # of the pool


def labels_page(pool: LabelledPool) -> Page:
    job, judged = pool.finished.job, found if not isinstance(found := judged_for(pool), str) else None
    result = describe_pool(pool, None, PRECISION if judged else None, True, not pool.kind.has_volumes)
    if result.get("unlike_validation"):  # figures that do not hold are not shown to people
        result["estimated_accuracy"] = None
        result["classes"] = [row | {"own_threshold": None, "own_coverage": None} for row in result["classes"]]
    kind = pool.kind
    page = Page("Report on model-made labels", pool.finished.root.url, _figures(result, kind), _findings(result, kind))
    histograms = np.array(result["class_histograms"])
    columns = {
        "class": ("Class", "{}"),
        "images": ("Images", "{:,}"),
        "percent": (f"Of the {kind.units}", "{:.2f}%"),
        "confidence_percent": ("Mean confidence", "{:.1f}%"),
        "kept_percent": (f"Kept at {kind.threshold}", "{:.1f}%"),
        "precision": (f"Held-out precision at {kind.threshold}", "{:.1f}%"),
        "own_threshold": (f"Threshold for {PRECISION:.0%} precision", "{:.2f}"),
        "own_coverage": ("Its coverage", "{:.1f}%"),
    }
    table = Table(columns, result["classes"], [tint(number) for number in range(len(job.classes))])
    text = "A class has no threshold where the validation set cannot vouch for any." if judged else ""
    page.sections = [*confidence_sections(kind, job.classes, judged, histograms), Section("Classes", text, table=table)]
    page.sections += _galleries(pool)
    run = Location(job.model).parent
    if (state := RunState.find(run)) and state.reference == job.model_digest and RunRecord.find(run):
        page.sections += training_sections(run, inspect(run))
    return page


def _figures(result: Result, kind: Kind) -> list[tuple[str, str]]:
    figures = [(f"{result['images']:,}", "images labelled")]
    if result["estimated_accuracy"] is not None:
        figures.append((f"{result['estimated_accuracy']:.1f}%", "estimated accuracy"))
    if result["confidence_percent"] is None:
        return figures
    figures.append((f"{result['confidence_percent']:.1f}%", "mean confidence"))
    return [*figures, (f"{result['kept_percent']:.1f}%", f"of {kind.units} reach {kind.threshold}")]


def _findings(result: Result, kind: Kind) -> list[Finding]:
    findings = []
    if result["estimated_accuracy"] is not None:
        judged = f"boxes from {kind.threshold} up" if kind.has_boxes else kind.units
        low, high = result["estimated_accuracy_interval"].values()
        findings.append(
            f"About {result['estimated_accuracy']:.1f}% of the pool's {judged} are labelled right ({low:.1f} to "
            f"{high:.1f}), judging by {result['validation_images']:,} validation "
            f"{'volumes' if kind.has_volumes else 'images'}."
        )
    if result.get("precision") is not None and result["kept_percent"] is not None:
        findings.append(
            f"A threshold of {kind.threshold} keeps {result['kept_percent']:.0f}% of the pool's {kind.units}. "
            f"On the validation set, {result['precision']:.1f}% of such {kind.units} are right."
        )
    if result.get("duplicates"):
        findings.append(
            f"Near-duplicates of other images: {result['duplicates']:,}. `select --dedupe` leaves them out."
        )
    if (far := result.get("far_from_labeled", 0)) > MANY_FAR * result["images"]:
        findings.append(
            f"Far from the labelled images (up to 256 of them): {far / result['images']:.0%} of the pool, where about "
            "5% is usual. `select --by odd` lists those images."
        )
    warnings = list(result["caveats"])
    if weak := [
        row["class"] for row in result["classes"] if row.get("precision") is not None and row["precision"] < 80
    ]:
        warnings.append(f"Even at {kind.threshold}, over a fifth of the {kind.units} are wrong in: {listed(weak, 10)}.")
    if absent := [row["class"] for row in result["classes"] if not row["images"]]:
        warnings.append(f"No {kind.unit} of the pool was labelled as: {listed(absent, 10)}.")
    if result["skipped"]:
        warnings.append(f"{result['skipped']:,} corrupt images were skipped. `inspect` lists them.")
    return [*map(Finding, findings), *(Finding(text, True) for text in warnings)]


def _galleries(pool: LabelledPool) -> list[Section]:
    dataset, has_volumes = pool.finished.dataset, pool.kind.has_volumes
    confidence, doubt = (own := pool.column("confidence"), 1 - own) if has_volumes else (pool.confidence, pool.doubt)

    kind = pool.kind
    reading = Reading(kind, dataset.manifest.classes, first_kept(kind.threshold) if kind.has_boxes else 0)

    def gallery(title: str, text: str, rows: np.ndarray, caption: Callable[[int], str], left: str = "") -> Section:
        rows = rows[np.sort(np.unique(dataset.units[rows], return_index=True)[1])]  # one slice of a volume
        found = dict(
            dataset.rows(chosen := rows[:PICTURES].tolist(), [*dataset.manifest.labeled_parts, *[left] * bool(left)])
        )
        return Section(
            title, text, pictures=[_picture(dataset, found[row], reading, caption(row), left) for row in chosen]
        )

    def sureness(row: int) -> str:
        return f"mean confidence {confidence[row]:.0%}"

    # Where most images are empty, those would fill the gallery of the surest.
    rows, ids, counts, _ = pool.class_rows
    is_thing = ids >= kind.has_background(reading.classes)
    shown = np.bincount(rows, counts * is_thing, len(pool)) / pool.column("count").clip(min=1)
    sections = [
        gallery(
            "The surest images", "With their model-made labels.", np.lexsort((-confidence, shown < 0.02)), sureness
        ),
        gallery("The least sure", "", np.argsort(-doubt), sureness),
    ]
    if (distance := pool.distance) is not None:
        text = "The farthest from the labelled set. Up to a distance of 1 is usual."
        sections.append(gallery("The oddest", text, np.argsort(-distance), lambda row: f"distance {distance[row]:.2f}"))
    if "truth" in dataset.manifest.parts:
        wrong, text = pool.disagreement(), "The given labels on the left, and the model's on the right."
        rows = np.argsort(-wrong)
        sections.append(gallery("Likely label errors", text, rows, lambda row: f"score {wrong[row]:.2f}", "truth"))
    return sections


def _picture(dataset: Dataset, row: Row, reading: Reading, caption: str, left: str) -> Picture:
    try:
        (sample,) = read_samples(dataset.location, [row])
    except UserError as error:  # the labels only point to the pool, which may have gone
        return Picture(b"", row.name, str(error))
    parts = [*[left or None] * (bool(left) or reading.kind.has_masks), reading.kind.target]
    reading.picture(sample, parts, SIDE).save(sink := io.BytesIO(), "JPEG", quality=85)
    return Picture(sink.getvalue(), row.name, caption)
