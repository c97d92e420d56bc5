"""Pairing confidence with accuracy, from predictions whose truth is known. Images are the independent unit."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..storage.statistics import BINS, CENTRES, image_numbers, matrix
from ..storage.volumes import volume_numbers

LEVEL = 0.9  # of every interval
LEAST_IMAGES = 10  # for an estimate of a pool's accuracy
LEAST_CLASS_IMAGES = 3  # with kept pixels of a class, for a threshold
RESAMPLES = 400


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def t_quantile(freedom: float) -> float:
    """The half-width of a two-sided interval, in standard errors."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + LEVEL) / 2))


def at_least(histograms: np.ndarray) -> np.ndarray:
    """Counts by confidence bin, to the counts that each threshold keeps."""
    return histograms[..., ::-1].cumsum(-1)[..., ::-1]


@dataclass
class Judged:
    """Predictions with their truth. The rows of `judged` and `correct` are for an image and a predicted class."""

    confidence: np.ndarray  # (images,) the mean over all pixels, as a pool's is
    image: np.ndarray  # (rows,)
    class_id: np.ndarray  # (rows,)
    judged: np.ndarray  # (rows, BINS) pixels whose truth is not ignored
    correct: np.ndarray  # (rows, BINS)

    @staticmethod
    def of(images: pa.Table, truth: pa.Table) -> "Judged":
        numbers, ids = image_numbers(truth, images), truth["class_id"].to_numpy()
        return Judged(images["confidence"].to_numpy(), numbers, ids, matrix(truth, "judged"), matrix(truth, "correct"))

    def merged(self, units: np.ndarray, classes: int) -> "Judged":
        """With the images of each unit as one, where they are not independent."""
        cells, rows = np.unique(units[self.image].astype(np.int64) * classes + self.class_id, return_inverse=True)
        totals = np.zeros((2, len(cells), BINS), np.int64)
        for total, counts in zip(totals, (self.judged, self.correct), strict=True):
            np.add.at(total, rows, counts)
        return Judged(np.bincount(units, self.confidence) / np.bincount(units), *np.divmod(cells, classes), *totals)

    def from_bin(self, first: int) -> "Judged":
        """As if the predictions of lower confidence had never been made."""
        judged, correct = (counts * (np.arange(BINS) >= first) for counts in (self.judged, self.correct))
        confidence = self.by_image(judged @ CENTRES) / self.by_image(judged.sum(1)).clip(min=1)
        return Judged(confidence, self.image, self.class_id, judged, correct)

    def by_class(self, classes: int) -> np.ndarray:
        """(2, K, BINS) judged and correct pixels."""
        totals = np.zeros((2, classes, BINS), np.int64)
        for total, counts in zip(totals, (self.judged, self.correct), strict=True):
            np.add.at(total, self.class_id, counts)
        return totals

    def by_image(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.image, values, len(self.confidence))

    def estimate_accuracy(self, pool_confidence: float, pool_images: float) -> Estimate | None:
        """The percentage of a pool's pixels that are right, from a line through the images' confidence and accuracy.

        The interval adds the line's error, by leaving out each image in turn, to the pool's own luck.
        """
        pixels, right = (self.by_image(counts.sum(1)) for counts in (self.judged, self.correct))
        weight, x = pixels[pixels > 0], self.confidence[pixels > 0].astype(float) - pool_confidence
        if (count := len(weight)) < LEAST_IMAGES:
            return None
        y = right[pixels > 0] / weight
        terms = weight * np.stack([np.ones(count), x, y, x * x, x * y])
        sums = np.column_stack([terms.sum(1), terms.sum(1, keepdims=True) - terms])  # of all, then less each image
        mean_x, mean_y, mean_xx, mean_xy = sums[1:] / sums[0]
        slopes = (mean_xy - mean_x * mean_y) / (mean_xx - mean_x**2 + 1e-9)
        values = mean_y - slopes * mean_x
        scatter = np.mean((weight / weight.mean() * (y - values[0] - slopes[0] * x)) ** 2)
        half = t_quantile(count - 2) * np.sqrt((count - 1) * values[1:].var() + scatter / pool_images)
        return Estimate(*(100 * np.clip(values[0] + half * np.array([0, -1, 1]), 0, 1)).tolist())

    def thresholds(self, precision: float, classes: int) -> list[int | None]:
        """For each class, the lowest bin from which its precision holds in 90% of resamples of the images."""
        rng, found = np.random.default_rng(0), []
        for number in range(classes):
            judged, correct = (at_least(counts[self.class_id == number]) for counts in (self.judged, self.correct))
            times = rng.exponential(size=(RESAMPLES, len(judged)))
            holds = (times @ (correct - precision * judged) >= 0).mean(0) >= LEVEL
            holds &= (judged > 0).sum(0) >= LEAST_CLASS_IMAGES
            found.append(int(holds.argmax()) if holds.any() else None)
        return found

    def disagreement(self) -> np.ndarray:
        """For each image, the largest share of a predicted class that the truth contradicts, weighted by how surely.

        By class, or the size of an object would decide. A class of a few pixels counts less, and so does one that is
        partly right, which is how a model errs at an edge.
        """
        wrong, pixels = self.judged - self.correct, self.judged.sum(1)
        shares = wrong @ CENTRES / (pixels + 0.01 * self.by_image(pixels)[self.image] + 1)
        shares *= (wrong.sum(1) / pixels.clip(min=1)) ** 2
        np.maximum.at(scores := np.zeros(len(self.confidence)), self.image, shares)
        return scores


def held_out(judged: np.ndarray, correct: np.ndarray, first_kept: int | None) -> dict[str, float | None]:
    """Precision and coverage in percent, from two histograms."""
    kept, right = (0, 0) if first_kept is None else (int(judged[first_kept:].sum()), int(correct[first_kept:].sum()))
    return {
        "precision": 100 * right / kept if kept else None,
        "coverage": 100 * kept / int(judged.sum()) if judged.any() else None,
    }


def reliability(judged: np.ndarray, correct: np.ndarray, width: int = 5) -> list[dict[str, Any]]:
    """Accuracy against confidence, in bins of `width` percent."""
    pixels, right, sure = (x.reshape(-1, width).sum(1) for x in (judged, correct, judged * (np.arange(BINS) + 0.5)))
    return [
        {
            "confidence": float(sure[n] / pixels[n]),
            "accuracy": float(100 * right[n] / pixels[n]),
            "count": int(pixels[n]),
        }
        for n in np.flatnonzero(pixels)
    ]


def validation_results(tables: dict[str, pa.Table], has_volumes: bool, classes: int) -> Judged:
    """From a reference's tables. The slices of a volume count as one image."""
    judged = Judged.of(tables["images"], tables["truth"])
    return judged.merged(volume_numbers(tables["images"]["name"].to_pylist()), classes) if has_volumes else judged
