"""The output of `label` as the analyses read it: a shard at a time, with a few numbers kept for each image."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from ..storage.errors import UserError
from ..storage.labels import Finished, LabelsRecord
from ..storage.location import Location
from ..storage.references import Reference
from ..storage.statistics import BINS, CENTRES, first_kept, image_numbers, matrix
from ..storage.tasks import KINDS, Kind
from . import similarity
from .trust import Estimate, Judged

SAMPLED_SHARDS = 64
Reader = Callable[[pa.Table], np.ndarray]


def embeddings_in(table: pa.Table) -> np.ndarray:
    return matrix(table, "embedding")


def signatures_in(table: pa.Table) -> np.ndarray:
    return similarity.signatures(matrix(table, "embedding"), matrix(table, "thumbnail"))


@dataclass
class LabelledPool:
    finished: Finished
    reference: Reference | None

    @staticmethod
    def open(root: Location) -> "LabelledPool":
        job = LabelsRecord.find(root)
        if job is None:
            raise UserError(f"{root} holds no labels. Give the output of `labelmill label`.")
        return LabelledPool(Finished.read(root, job), Reference.find(root, job.model_digest))

    def validated_by(self, val: "LabelledPool") -> "LabelledPool":
        """With the labels of a labelled set as its yardstick, in place of the run's."""
        ours, theirs, place = self.finished.job, val.finished.job, val.finished.root
        if "truth" not in theirs.parts or not val.finished.images:
            raise UserError(f"{place} has no true labels. Make it with `labelmill label MODEL VALIDATION_SET {place}`.")
        if (theirs.model_digest, theirs.views) != (ours.model_digest, ours.views):
            raise UserError(f"{place} came from another model, or other inference, flip or scales. Use the same.")
        shards = list(val.finished.tables(("images", None), ("truth", None), ("embeddings", None)))
        tables = dict(
            zip(("images", "truth", "embeddings"), map(pa.concat_tables, zip(*shards, strict=True)), strict=True)
        )
        return replace(
            self, reference=Reference(ours.views, (self.reference.tables if self.reference else {}) | tables)
        )

    @property
    def kind(self) -> Kind:
        return KINDS[self.finished.job.task]

    def __len__(self) -> int:
        return self.finished.images

    def known(self, table: str, read: Reader = embeddings_in) -> np.ndarray | None:
        """The vectors of the validation set (`embeddings`), or of the labelled set (`labeled_embeddings`)."""
        found = self.reference and self.reference.tables.get(table)
        return read(found) if found else None

    @cached_property
    def confidence(self) -> np.ndarray:
        """Of each image, or of its volume. Of boxes only those count that are usually kept, and without any it is 0."""
        if self.kind.has_boxes:
            return self._boxes[1]
        return self.finished.dataset.by_unit(self.column("confidence"))

    @cached_property
    def doubt(self) -> np.ndarray:
        """A box is in doubt where its score is near a half, and matters by its score."""
        if self.kind.has_boxes:
            return self._boxes[2]
        return 1 - self.confidence

    @cached_property
    def _boxes(self) -> np.ndarray:
        """(3, images) the boxes that are usually kept, their mean confidence, and the doubt."""
        is_kept = np.arange(BINS) >= first_kept(self.kind.threshold)
        weights = np.stack([is_kept, is_kept * CENTRES, CENTRES, CENTRES * np.minimum(CENTRES, 1 - CENTRES)])
        tables = self.finished.tables(("images", ["histogram"]))
        kept, sure, scores, doubt = np.hstack([weights @ matrix(table, "histogram").T for (table,) in tables])
        return np.stack([kept, sure / kept.clip(min=1), doubt / scores.clip(min=1e-9)])

    def estimate_accuracy(self, judged: Judged) -> Estimate | None:
        """Of all its predictions; or of the boxes that are usually kept, since most stored ones are faint."""
        if self.kind.has_boxes:
            judged, (counts, confidence, _) = judged.from_bin(first_kept(self.kind.threshold)), self._boxes
        else:
            counts, confidence = self.column("count"), self.column("confidence")
        sizes = np.bincount(self.finished.dataset.units, counts)
        if not sizes.any():
            return None
        return judged.estimate_accuracy(
            float(np.average(confidence, weights=counts)), sizes.sum() ** 2 / (sizes @ sizes)
        )

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([table[name].to_numpy().copy() for (table,) in self.finished.tables(("images", [name]))])

    def vectors(self, read: Reader = embeddings_in) -> Iterator[np.ndarray]:
        return (read(table) for (table,) in self.finished.tables(("embeddings", ["embedding", "thumbnail"])))

    def sample(self, most: int, read: Reader = embeddings_in) -> np.ndarray:
        """The vectors of about `most` images from all over the pool."""
        rng, notes = np.random.default_rng(0), self.finished.notes
        numbers = rng.permutation([number for number in notes if notes[number]["rows"]])[:SAMPLED_SHARDS].tolist()
        some = replace(self, finished=replace(self.finished, notes={number: notes[number] for number in numbers}))
        share = most / len(some)
        return np.concatenate([piece[rng.random(len(piece)) < share] for piece in some.vectors(read)])

    def duplicate_of(self, counted: np.ndarray | None = None) -> np.ndarray:
        counted, sample = np.ones(len(self), bool) if counted is None else counted, self.sample(64_000, signatures_in)
        return similarity.duplicates(self.vectors(signatures_in), sample, self._near, counted)

    @cached_property
    def leak_of(self) -> np.ndarray | None:
        val = self.known("embeddings", signatures_in)
        return None if val is None else similarity.leaks(self.vectors(signatures_in), val, self._near)

    @property
    def labeled_leaks(self) -> list[str]:
        """The validation images that one of the embedded labelled images nearly repeats, in other bytes."""
        val, labeled = (self.known(table, signatures_in) for table in ("embeddings", "labeled_embeddings"))
        if not self.reference or val is None or labeled is None or self.kind.has_volumes:  # blank slices are all alike
            return []
        rows = np.unique(similarity.leaks([labeled], val, self._near))
        return self.reference.tables["embeddings"]["name"].take(rows[rows >= 0]).to_pylist()

    @cached_property
    def distance(self) -> np.ndarray | None:
        labeled = self.known("labeled_embeddings")
        return None if labeled is None else similarity.distances(self.vectors(), labeled)

    @cached_property
    def _near(self) -> float:
        known = [self.known(table, signatures_in) for table in ("embeddings", "labeled_embeddings")]
        return similarity.duplicate_distance(self.sample(2000, signatures_in), *(x for x in known if x is not None))

    @cached_property
    def class_rows(self) -> tuple[np.ndarray, ...]:
        """For each image and class in it: the image's row, the class, its count, and their mean confidence."""
        columns, pieces, start = ["class_id", "count", "confidence"], [], 0
        for images, classes in self.finished.tables(("images", ["key"]), ("classes", ["key", *columns])):
            pieces.append([start + image_numbers(classes, images), *(classes[c].to_numpy().copy() for c in columns)])
            start += len(images)
        return tuple(map(np.concatenate, zip(*pieces, strict=True)))

    def disagreement(self) -> np.ndarray:
        if "truth" not in self.finished.job.parts:
            raise UserError(
                f"{self.finished.root} has no true labels to find errors in. Run `labelmill label` on a labelled set."
            )
        shards = self.finished.tables(("images", ["key", "confidence"]), ("truth", None))
        return np.concatenate([Judged.of(*tables).disagreement() for tables in shards])
