"""Simulated sweeps, whose true law is known."""

import numpy as np
import pytest
from labelmill.pipeline import scaling

SIZES = (0, 1000, 4000, 16_000, 64_000)


def simulated(rng, span=None, noise=None, seeds=3, sizes=SIZES):
    span, noise = rng.uniform(2, 10) if span is None else span, noise or rng.uniform(0.1, 0.5)
    knee, power = np.exp(rng.uniform(np.log([300, 0.15]), np.log([20_000, 1.2])))

    def gain(size):
        return span - span * (1 + size / knee) ** -power

    return gain, {size: list(60 + gain(size) + rng.normal(0, noise, seeds)) for size in sizes}


def test_the_intervals_cover_the_truth_as_often_as_they_say():
    rng, hits = np.random.default_rng(0), []
    for _ in range(400):
        gain, scores = simulated(rng)
        law = scaling.Law.fit(scores)
        checks = [
            (scaling.measured_gain(scores, 4000), gain(4000)),
            (scaling.interval(law.gain(128_000)), gain(128_000)),
            (scaling.interval(law.gain(640_000)), gain(640_000)),
            (scaling.interval(law.gain(640_000) - law.gain(64_000)), gain(640_000) - gain(64_000)),
            (scaling.interval(scaling.predicted_largest(scores)), np.mean(scores[64_000])),
        ]
        hits.append([low <= truth <= high for (_, low, high), truth in checks] + [not scaling.objection(scores)])
    hits = np.array(hits)
    for rates in (hits[:, :-1].mean(0), hits[hits[:, -1], 1:4].mean(0)):  # also among the forecasts that are given
        assert rates == pytest.approx(0.9, abs=0.05)
    assert hits[:, -1].mean() > 0.75  # one sound sweep in ten fails its self-test by chance


def test_a_pool_that_adds_nothing_gets_no_forecast():
    rng = np.random.default_rng(1)
    reasons = [scaling.objection(simulated(rng, span=0)[1]) for _ in range(100)]
    assert reasons.count(None) <= 5
    assert sum("within the noise" in (reason or "") for reason in reasons) >= 80


def test_other_reasons_for_no_forecast():
    rng = np.random.default_rng(2)

    def around(*means):
        return {size: list(rng.normal(mean, 0.1, 3)) for size, mean in zip(SIZES, means, strict=True)}

    assert "One seed" in scaling.objection(simulated(rng, seeds=1)[1])
    assert "fewer than 3" in scaling.objection(simulated(rng, span=10, sizes=(0, 4000, 64_000))[1])
    assert "scored lower" in scaling.objection(simulated(rng, span=-5)[1])
    assert "do not follow" in scaling.objection(around(60, 64, 61, 65, 62))
    assert "not identified" in scaling.objection(around(60, 60.01, 60.05, 60.2, 60.8))
