"""PseCo's worked examples, and boxes staying on their objects."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from builders import encoded
from labelmill.models.detector import Detector
from labelmill.models.weights import ModelCard
from labelmill.pipeline.detection import losses, views
from labelmill.pipeline.detection.scores import scores, tally, verdicts
from labelmill.pipeline.methods import pseco
from labelmill.pipeline.records import RIGHT, UNJUDGED, WRONG
from labelmill.storage.index import Sample
from labelmill.storage.targets import Box, encode_boxes
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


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


def scored(images, classes):
    samples = (Sample(SimpleNamespace(key=f"{n:03d}"), {"boxes": encode_boxes(own[0])}) for n, own in enumerate(images))
    return scores(
        [tally(SimpleNamespace(boxes=own[1]), s, classes)[0] for own, s in zip(images, samples, strict=True)], classes
    )


@pytest.mark.parametrize("seed", range(8))
def test_average_precision_is_that_of_pycocotools(seed):
    rng = np.random.default_rng(seed)

    def boxes(most, is_found):  # on a coarse grid, with few scores, so that overlaps and scores tie
        corners = rng.integers(3, size=(rng.integers(most), 4)) + np.array([0, 0, 6, 6.0])
        ends = sorted(rng.integers(1, 6, len(corners)) / 5, reverse=True)
        kinds = ((float(end), False) if is_found else (None, bool(rng.random() < 0.15)) for end in ends)
        return [Box(int(rng.integers(3)), tuple(own), *kind) for own, kind in zip(corners.tolist(), kinds, strict=True)]

    images, sets = [(boxes(7, False), boxes(14, True)) for _ in range(25)], [COCO(), COCO()]
    for side, coco in enumerate(sets):
        every = [(n, box, *box.box) for n, own in enumerate(images) for box in own[side]]
        coco.dataset = {"images": [{"id": n} for n in range(25)], "categories": [{"id": n} for n in range(4)]}
        coco.dataset["annotations"] = [
            {"id": n, "image_id": image, "category_id": box.class_id, "bbox": [x, y, u - x, v - y], "area": 1}
            | {"iscrowd": int(box.ignore), "score": box.score}
            for n, (image, box, x, y, u, v) in enumerate(every, 1)
        ]
        coco.createIndex()
    evaluation = COCOeval(*sets, "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    ours = scored(images, list("abcd"))
    assert [ours[key] for key in ("ap", "ap50", "ap75")] == pytest.approx(100 * evaluation.stats[:3], abs=1e-9)
    assert ours["ap50"] > ours["ap75"] > 0


def test_average_precision_and_verdicts():
    truth = [Box(0, (0, 0, 10, 10)), Box(0, (20, 20, 30, 30)), Box(0, (50, 50, 90, 90), ignore=True)]
    found = [Box(0, own, 0.9 - n / 10) for n, own in enumerate([(0, 0, 10, 10), (0, 0, 10, 9), (60, 60, 70, 70)])]
    assert verdicts([*found, Box(1, (20, 20, 30, 30), 0.1)], truth)[:, 0].tolist() == [RIGHT, WRONG, UNJUDGED, WRONG]
    result = scored([(truth, found), ([], [])], ["x", "never seen"])
    assert (result["ap"], result["ap50"]) == pytest.approx([100 * 51 / 101] * 2)
    assert scored([(truth, [])], ["x"])["ap50"] == 0


def test_the_coarsest_maps_have_the_same_gradient_in_bf16():
    torch.manual_seed(0)
    network = Detector(ModelCard("detection", "tiny-untrained", ["x"], 56)).to(memory_format=torch.channels_last)
    network.encoder.initialise()
    images, gradients = 255 * torch.rand(8, 3, 56, 56), []
    for in_bf16 in (False, True, True, True):
        with torch.autocast("cpu", torch.bfloat16, in_bf16):
            loss = network.pyramid(images)[0][-1].float().square().sum()
        gradients += torch.autograd.grad(loss, network.head.extra[1].weight)
    assert all((own - gradients[0]).abs().max() < 0.1 * gradients[0].abs().max() for own in gradients[1:])
