"""What a sweep over pool sizes says: the gain at each, a saturating power law through them, and when to say nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .trust import LEVEL, Estimate, t_quantile

Scores = Mapping[int, Sequence[float]]  # each seed's score by pool size, with 0 for labels alone
DRAWS = 4000
LEAST_SIZES = 3
_POWERS = np.geomspace(0.1, 2, 14)


@dataclass
class Law:
    """Draws from the posterior of error(n) = floor + a · (1 + n / knee)^-power, where error is 100 less the score."""

    start: np.ndarray  # the score without a pool
    span: np.ndarray  # a: what an endless pool would add
    knee: np.ndarray
    power: np.ndarray
    noise: np.ndarray  # between seeds
    misfit: float  # the squared error of the best curve

    @staticmethod
    def fit(scores: Scores) -> "Law":
        """Linear in start and span, so exact for each point of a grid over knee and power, which is their prior."""
        sizes = np.array([size for size, own in scores.items() for _ in own], float)
        y = np.concatenate([np.asarray(own, float) for own in scores.values()])
        knees = np.geomspace(sizes[sizes > 0].min() / 10, sizes.max() * 3, 24)
        knee, power = (grid.ravel() for grid in np.meshgrid(knees, _POWERS))
        reach = _rise(sizes.max(), knee, power)
        x = _rise(sizes[:, None], knee, power) / reach  # so that the slope is the gain at the largest size
        spread = np.square(x - x.mean(0)).sum(0)
        slope = (y - y.mean()) @ x / spread
        misfit, freedom = (np.square(y - y.mean()).sum() - slope**2 * spread).clip(min=1e-12), len(y) - 2
        weight = np.exp(-0.5 * (np.log(spread) + freedom * np.log(misfit / misfit.min())))
        rng = np.random.default_rng(0)
        at = rng.choice(len(weight), DRAWS, p=weight / weight.sum())
        noise = np.sqrt(misfit[at] / rng.chisquare(freedom, DRAWS))
        gain = rng.normal(slope[at], noise / np.sqrt(spread[at]))
        start = rng.normal(y.mean(), noise / np.sqrt(len(y))) - gain * x.mean(0)[at]
        return Law(start, gain / reach[at], knee[at], power[at], noise, float(misfit.min()))

    def gain(self, size: float) -> np.ndarray:
        return np.minimum(self.span * _rise(size, self.knee, self.power), 100 - self.start)


def _rise(size: Any, knee: np.ndarray, power: np.ndarray) -> np.ndarray:
    return 1 - (1 + size / knee) ** -power


def interval(draws: np.ndarray) -> Estimate:
    return Estimate(*np.quantile(draws, [0.5, (1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist())


def seed_noise(scores: Scores) -> tuple[float, int]:
    """The pooled standard deviation between seeds, and its degrees of freedom."""
    freedom = sum(len(own) - 1 for own in scores.values())
    return float(np.sqrt(sum(np.var(own) * len(own) for own in scores.values()) / max(1, freedom))), freedom


def measured_gain(scores: Scores, size: int) -> Estimate:
    """Over labels alone. It needs two seeds."""
    (noise, freedom), gain = seed_noise(scores), float(np.mean(scores[size]) - np.mean(scores[0]))
    half = t_quantile(freedom) * noise * (1 / len(scores[size]) + 1 / len(scores[0])) ** 0.5
    return Estimate(gain, gain - half, gain + half)


def predicted_largest(scores: Scores) -> np.ndarray:
    """Draws of the largest size's mean score, from the smaller sizes alone."""
    largest = max(scores)
    law = Law.fit({size: own for size, own in scores.items() if size < largest})
    return np.random.default_rng(1).normal(law.start + law.gain(largest), law.noise / len(scores[largest]) ** 0.5)


def objection(scores: Scores) -> str | None:
    """Why these scores support no forecast, if they do not."""
    from scipy.special import fdtrc

    largest, (noise, freedom) = max(scores), seed_noise(scores)
    if min(map(len, scores.values())) < 2:
        return "One seed cannot tell a gain from noise. Add seeds."
    gain = measured_gain(scores, largest)
    if gain.high < 0:
        return "The largest pool scored lower than labels alone, so more of it would not pay with these settings."
    if gain.low <= 0:
        return "The gain is within the noise between seeds. More seeds or longer runs might show one."
    if len(scores) - 1 < LEAST_SIZES:
        return f"The fit is not identified by fewer than {LEAST_SIZES} pool sizes. Add sizes."
    law, spare = Law.fit(scores), max(1, len(scores) - 3)
    if fdtrc(spare, freedom, max(0, law.misfit - freedom * noise**2) / spare / (noise**2 + 1e-12)) < 0.01:
        return "The fit is not identified: the scores do not follow a saturating power law."
    _, low, high = interval(law.gain(4 * largest) - law.gain(largest))
    if high - low > gain.value:
        return "The fit is not identified: the curve has not bent enough to say where it leads. Add a larger size."
    _, low, high = interval(predicted_largest(scores))
    if not low <= np.mean(scores[largest]) <= high:
        return "The fit failed its test: the smaller sizes do not predict the largest."
    return None
