import numpy as np
import pytest
from labelmill.pipeline import similarity
from labelmill.pipeline.trust import Judged, held_out, reliability


def judged_from(rows, confidence=None):
    """`rows` are (image, class, {bin: (judged, correct)})."""
    counts = np.zeros((2, len(rows), 100), np.int32)
    for number, (_, _, bins) in enumerate(rows):
        for at, pair in bins.items():
            counts[:, number, at] = pair
    images, ids = (np.array([row[i] for row in rows]) for i in (0, 1))
    return Judged(np.full(images.max() + 1, 0.9) if confidence is None else confidence, images, ids, *counts)


def test_precision_coverage_and_reliability_by_hand():
    judged = judged_from([(0, 0, {50: (10, 4), 96: (30, 27)}), (1, 0, {99: (60, 60)}), (1, 1, {20: (5, 0)})])
    totals = judged.by_class(3)
    assert held_out(*totals[:, 0], 95) == pytest.approx({"precision": 100 * 87 / 90, "coverage": 90})
    assert held_out(*totals[:, 1], 95) == {"precision": None, "coverage": 0}
    assert held_out(*totals[:, 2], 0) == {"precision": None, "coverage": None}
    assert reliability(*totals[:, 0]) == [
        {"confidence": 50.5, "accuracy": 40, "count": 10},
        pytest.approx({"confidence": 98.5, "accuracy": 100 * 87 / 90, "count": 90}),
    ]


def test_a_threshold_needs_several_images_and_not_only_many_pixels():
    steady = [(image, 0, {40: (100, 50), 80: (100, 99)}) for image in range(8)]
    one_image = [(0, 1, {90: (10**6, 10**6)})]
    one_of_five_wrong = [(image, 2, {90: (100, 100 * (image > 0))}) for image in range(5)]
    assert judged_from(steady + one_image + one_of_five_wrong).thresholds(0.79, 4) == [41, None, None, None]


def test_more_pixels_do_not_narrow_the_interval_and_more_images_do():
    def width(images, pixels):
        rng = np.random.default_rng(0)
        rows = [(n, 0, {90: (100 * pixels, (70 + 20 * (n % 2)) * pixels)}) for n in range(images)]
        estimate = judged_from(rows, rng.uniform(0.8, 1, images)).estimate_accuracy(0.9, 10**6)
        return estimate and estimate.high - estimate.low

    assert width(40, 1) == pytest.approx(width(40, 10_000))
    assert width(160, 1) == pytest.approx(width(40, 1) / 2, rel=0.15)
    assert width(9, 1) is None


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)


@pytest.mark.parametrize("exact_up_to", [10_000, 100])
def test_planted_duplicates_are_found_by_either_index(exact_up_to, monkeypatch):
    monkeypatch.setattr(similarity, "EXACT_UP_TO", exact_up_to)
    rng = np.random.default_rng(0)
    points, expected = rng.normal(size=(3000, 64)), np.full(3000, -1)
    expected[2000::10], expected[100:130] = np.arange(0, 2000, 20) + 15, 7  # across batches, and many of one
    expected[2050] = -1  # its original is itself a copy
    points[expected >= 0] = points[expected[expected >= 0]] + rng.normal(0, 0.02, ((expected >= 0).sum(), 64))
    points = unit(points)
    near, everything = similarity.duplicate_distance(points), np.ones(3000, bool)
    assert similarity.duplicates(np.array_split(points, 7), points, near, everything).tolist() == expected.tolist()
    everything[7] = False
    assert similarity.duplicates([points], points, near, everything)[100:130].tolist() == [-1] + [100] * 29
    assert similarity.leaks([points[2000:2012]], points[:100], near).tolist() == [15, *[-1] * 9, 35, -1]


def test_a_slow_pan_does_not_chain_into_one_image():
    angles = np.linspace(0, 3, 300)
    points = unit(np.column_stack([np.cos(angles), np.sin(angles)]))
    original = similarity.duplicates([points], points, 0.01, np.ones(300, bool))
    assert (original < 0).sum() == pytest.approx(30, abs=3)


def test_a_shift_is_told_from_chance():
    rng = np.random.default_rng(0)
    alike = [similarity.is_shifted(rng.normal(size=(20, 16)), rng.normal(size=(200, 16))) for _ in range(100)]
    assert sum(alike) <= 4
    assert similarity.is_shifted(rng.normal(size=(20, 16)), rng.normal(0.6, size=(200, 16)))


def test_a_varied_shortlist_visits_every_cluster():
    rng = np.random.default_rng(0)
    points = unit(np.repeat(np.eye(5), 40, axis=0) + rng.normal(0, 0.01, (200, 5)))
    chosen = similarity.varied(points, np.linspace(1, 0.5, 200), 5)
    assert chosen[0] == 0
    assert sorted(chosen // 40) == [0, 1, 2, 3, 4]
    assert sorted(similarity.varied(points[[0, 0, 0]], np.zeros(3), 9)) == [0, 1, 2]


def test_faint_predictions_can_be_left_out_of_an_estimate():
    counts = np.zeros((2, 12, 100), np.int64)
    counts[0, :, 10], counts[0, :, 70], counts[1, :, 70] = 90, 10, 8
    judged = Judged(np.full(12, 0.165), np.arange(12), np.zeros(12, int), *counts)
    assert judged.estimate_accuracy(0.165, 100).value == pytest.approx(8)
    assert judged.from_bin(50).estimate_accuracy(0.705, 100).value == pytest.approx(80)
