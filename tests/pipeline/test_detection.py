"""PseCo's worked examples, and boxes staying on their objects."""

import numpy as np
import pytest
import torch
from builders import encoded
from labelmill.pipeline.detection import losses, views
from labelmill.pipeline.detection.predict import verdicts
from labelmill.pipeline.detection.scores import scores
from labelmill.pipeline.methods import pseco
from labelmill.storage.index import Sample
from labelmill.storage.targets import Box, encode_boxes


def test_the_count_comes_from_the_overlaps_and_the_choice_from_the_quality():
    overlap, score = torch.tensor([0.9, 0.8, 0.6, 0.5, 0.39, 0.45]), torch.tensor([0.1, 0.8, 0.9, 0.5, 1, 0.1])
    assert pseco.best_candidates(overlap, score, torch.tensor([0, 0, 0, 0, 1, 2]), 3).tolist() == [-1, 0, 0, -1, -1, 2]


def test_voting():
    boxes = torch.tensor([[0, 0, 10, 10], [20, 20, 30, 30.0]])
    guesses = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 6], [20, 20, 30, 24.0]])
    agreement = pseco.agreement(guesses, torch.tensor([0, 0, 1]), boxes)
    assert agreement.tolist() == pytest.approx([0.8, 0.8, 0.4])
    assert torch.cat(pseco.vote_weights(agreement.split(2))).tolist() == pytest.approx(
        [0.8889, 0.8889, 0.2222], abs=1e-4
    )
    assert pseco.vote_weights([torch.zeros(2)])[0].tolist() == [0, 0]


def test_box_transfer():
    mirrored, doubled = np.array([[-1, 0, 100], [0, 1, 0], [0, 0, 1]]), np.diag([2, 2, 1])
    moved = views.moved(torch.tensor([[20.0, 40, 60, 80]]), mirrored @ np.linalg.inv(doubled), 100)
    assert moved.tolist() == [[70, 20, 90, 40]]


def test_class_loss():
    assert losses.class_loss(torch.zeros(2, 2), torch.tensor([1])).item() == pytest.approx(2.1661, abs=1e-4)


def bounds(is_object):
    rows, columns = np.nonzero(is_object)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("seed", range(20))
def test_boxes_follow_their_objects_through_both_views(seed, monkeypatch):
    monkeypatch.setattr(views, "recoloured_view", lambda images, rngs: images)
    monkeypatch.setattr(views, "ERASED", 0)
    image, rng = np.zeros((100, 140, 3), np.uint8), np.random.default_rng(seed)
    image[35:60, 55:90] = 255
    sample = Sample(None, {"image": encoded(image), "boxes": encode_boxes([Box(2, (55, 35, 90, 60))])})
    view = views.weak_view(sample, 128, rng, 1.2)
    assert view["boxes"].tolist() == [pytest.approx([*bounds(view["image"][..., 0] > 127), 2, 1], abs=1)]
    strong, (matrix,) = views.strong_view(torch.from_numpy(view["image"]).permute(2, 0, 1)[None], [rng], 1.2, True)
    box, seen = (
        views.moved(torch.from_numpy(view["boxes"][:, :4]), matrix, 128)[0].numpy(),
        bounds(strong[0, 0].numpy() > 127),
    )
    assert (np.sign([-1, -1, 1, 1]) * (box - seen) > -1.5).all()
    assert np.median(abs(box - seen)) < 2


def test_average_precision_and_verdicts():
    truth = [Box(0, (0, 0, 10, 10)), Box(0, (20, 20, 30, 30)), Box(0, (50, 50, 90, 90), ignore=True)]
    found = [Box(0, own, 0.9 - n / 10) for n, own in enumerate([(0, 0, 10, 10), (0, 0, 10, 9), (60, 60, 70, 70)])]
    assert verdicts([*found, Box(1, (20, 20, 30, 30), 0.1)], truth) == [True, False, None, False]
    result = scores([("a", truth, found), ("b", [], [])], ["x", "never seen"])
    assert (result["ap"], result["ap50"]) == pytest.approx([100 * 51 / 101] * 2)
    assert scores([("a", truth, [])], ["x"])["ap50"] == 0
