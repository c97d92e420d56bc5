"""The method's worked examples."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from builders import PLAIN, stand_in
from labelmill.pipeline.config import Config
from labelmill.pipeline.default_recipe import Data
from labelmill.pipeline.fitting import fitted
from labelmill.pipeline.hardware import Worker
from labelmill.pipeline.learner import ema_decay
from labelmill.pipeline.loader import Batch
from labelmill.pipeline.methods import load_method
from labelmill.pipeline.methods.method import Step
from labelmill.pipeline.methods.unimatch_v2 import complementary_dropout
from labelmill.pipeline.optimizers import lr_factor
from labelmill.pipeline.segmentation import bands, losses, views
from labelmill.pipeline.segmentation.cross_entropy import cross_entropy, pixel_losses
from labelmill.pipeline.segmentation.losses import dice_losses, ohem_weights
from labelmill.pipeline.segmentation.scores import change_scores, confusion, scores


def logits_for(first_class):
    return torch.stack([first_class, 1 - first_class], dim=1).log()


def example_losses(method, monkeypatch, **settings):
    boxes = [(slice(0, 1), slice(1, 2)), None, None, (slice(0, 1), slice(0, 1))]
    weak, masks = [[[0.99, 0.60]], [[0.02, 0.97]]], [[[0, 0]], [[0, 255]]]
    return run_method(method, monkeypatch, weak, masks, boxes, slice(0, 2), **settings)


def run_method(method, monkeypatch, weak, masks, boxes, rows, **settings):
    """The student gives class 0 a probability of 0.8 on the strong views, and of 0.5 on all others."""
    boxes, masks, scales = iter(boxes), torch.tensor(masks, dtype=torch.uint8), []
    monkeypatch.setattr(views, "draw_box", lambda side, rng: next(boxes))
    monkeypatch.setattr(views, "recolour", lambda image, rng: 0.0 * image)
    images = torch.ones(*masks.shape, 3, dtype=torch.uint8)
    rngs = [np.random.default_rng(slot) for slot in range(2)]
    batch = Batch({"image": images, "mask": 0 * masks}, {"image": images, "mask": masks}, rngs)

    def student(images, **dropout):
        scales.append(dropout)
        return logits_for(torch.where(images[:, 0] > 0, 0.5, 0.8))

    config = fitted(Config(method=method, batch=2, threshold=0.95, burn_in=0, **PLAIN, **settings), Data(10, 28))
    teacher = stand_in(lambda images: logits_for(torch.tensor(weak)), widths=(4, 8))
    teacher.head = SimpleNamespace(width=6)
    step = Step(config, batch, teacher, Worker(torch.device("cpu")), torch.zeros(2), 0, losses, teacher)
    terms = [(*term.losses, term) for term in load_method(method)(step)]
    share = (rows.stop - rows.start) / 2
    means = {loss.name: float(term.total(student, rows) / loss.divisor / share) for loss, term in terms}
    return means, sum(loss.weight * means[loss.name] for loss, _ in terms), scales


def test_unimatch_v1_loss(monkeypatch):
    weak, boxes = [[[0.99, 0.60, 0.02]], [[0.50, 0.01, 0.50]]], [(slice(0, 1), slice(1, 2)), None, None, None]
    means, total, scales = run_method("unimatch-v1", monkeypatch, weak, [[[0] * 3]] * 2, boxes, slice(0, 1))
    expected = {"labeled": math.log(2), "strong_1": 1.14734, "strong_2": 0.61086, "perturbed": 0.46210}
    assert (means, total) == (pytest.approx(expected, abs=1e-5), pytest.approx(0.68187, abs=1e-5))
    assert scales[:3] == [{}] * 3
    first, second = scales[3]["tap_scale"][0]
    assert set(first.tolist()) == {0, 2}
    assert not torch.equal(first, second)


def test_the_ablations_are_settings(monkeypatch):
    assert example_losses("unimatch-v2", monkeypatch, dropout="none")[2] == [{}] * 3
    assert example_losses("unimatch-v2", monkeypatch, dropout="classifier")[2][1]["feature_scale"].shape == (2, 1, 6)
    total = example_losses("unimatch-v2", monkeypatch, unlabeled_weight=3)[1]
    assert total == pytest.approx((math.log(2) + 3 * (0.91629 + 0.14876) / 2) / 2, abs=1e-5)


@pytest.mark.parametrize(("target", "expected"), [([0, 1], 0.12698), ([0, 255], 0.51207), ([255, 255], 0)])
def test_dice_loss(target, expected):
    loss = dice_losses(logits_for(torch.tensor([[[0.8, 0.4]]])), torch.tensor([[target]], dtype=torch.uint8), 1)
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_change_scores():
    result = change_scores(confusion(np.uint8([0, 0, 0, 0, 0, 1, 1, 1]), np.uint8([0, 0, 0, 0, 1, 0, 1, 1]), 2), "ab")
    assert (result["changed_iou"], result["overall_accuracy"]) == (50, 75)
    assert result["classes"][0]["iou"] == pytest.approx(400 / 6)


def test_unimatch_v2_loss(monkeypatch):
    means, total, (labeled, first, second) = example_losses("unimatch-v2", monkeypatch)
    assert means == pytest.approx({"labeled": math.log(2), "strong_1": 0.91629, "strong_2": 0.14876}, abs=1e-5)
    assert total == pytest.approx(0.61284, abs=1e-5)
    assert labeled == {}
    assert (first["tap_scale"] + second["tap_scale"] == 2).all()
    assert not torch.equal(first["tap_scale"], second["tap_scale"])


def test_fixmatch_has_one_view_and_no_dropout(monkeypatch):
    _, total, scales = example_losses("fixmatch", monkeypatch)
    assert total == pytest.approx((math.log(2) + 0.91629) / 2, abs=1e-5)
    assert scales == [{}, {}]


def test_supervised_is_not_halved(monkeypatch):
    assert example_losses("supervised", monkeypatch)[1] == pytest.approx(math.log(2))


@pytest.mark.parametrize(("min_kept", "expected"), [(1, 0.85740), (3, 0.64598), (5, 0.51083), (200_000, 0.51083)])
def test_ohem(min_kept, expected):
    losses, valid = -torch.tensor([[0.9, 0.8, 0.6, 0.3, 1.0]]).log(), torch.tensor([[True] * 4 + [False]])
    assert (losses * ohem_weights(losses, valid, 0.7, min_kept)).sum().item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("batch", "group", "exempt"), [(1, 1, 0), (2, 2, 1), (3, 3, 1), (4, 2, 2), (8, 2, 4)])
def test_half_of_the_pairs_are_exempt_from_dropout(batch, group, exempt):
    scale = complementary_dropout([np.random.default_rng(slot) for slot in range(batch)], 384, group)
    is_exempt = (scale == 1).all(1)
    assert is_exempt.sum() == exempt
    assert set(scale[~is_exempt].ravel().tolist()) == {0, 2}
    assert scale[~is_exempt].mean().item() == pytest.approx(1, abs=0.15)


def test_miou():
    result = scores(confusion(np.uint8([0, 0, 1, 1, 1]), np.uint8([0, 1, 1, 1, 255]), 3), ["a", "b", "c"])
    assert [row["iou"] for row in result["classes"]] == pytest.approx([50, 200 / 3, 0])
    assert (result["miou"], result["miou_present"]) == pytest.approx((38.89, 58.33), abs=0.005)


def test_schedules():
    assert [ema_decay(step, 0.996) for step in (0, 1, 2, 249, 10**6)] == pytest.approx([0, 1 / 2, 2 / 3, 0.996, 0.996])
    assert ema_decay(248, 0.996) < 0.996
    assert [lr_factor(0, 100), lr_factor(50, 100)] == pytest.approx([1, 0.535887], abs=1e-6)
    cosine = [0.03 * lr_factor(step, 2**20, "cosine") for step in (500_001, 1_048_001)]
    assert cosine == pytest.approx([0.0237843, 0.0058749], abs=1e-7)
    steps = [lr_factor(step, 180_000, "step", 500 / 180_000) for step in (0, 250, 500, 119_999, 120_000)]
    assert steps == pytest.approx([0.001, 0.5005, 1, 1, 0.1])


@pytest.mark.parametrize("classes", [5, 19])
@pytest.mark.parametrize("band_logits", [1, 900, 1 << 20])
def test_the_banded_loss_and_its_gradient_are_the_plain_ones(band_logits, classes, monkeypatch):
    monkeypatch.setitem(bands.BAND_LOGITS, "cpu", band_logits)
    torch.manual_seed(0)
    logits = (5 * torch.randn(2, classes, 16, 16)).requires_grad_()
    target = torch.tensor([0, 1, 2, 3, 4, 255], dtype=torch.uint8)[torch.randint(6, (2, 28, 28))]
    weights = torch.rand(2, 28, 28) * (target != 255)
    full = torch.nn.functional.interpolate(logits, 28, mode="bilinear", align_corners=True)
    plain = torch.nn.functional.cross_entropy(full, target.long(), ignore_index=255, reduction="none")
    torch.testing.assert_close(pixel_losses(logits, target) * (target != 255), plain, atol=1e-4, rtol=0)
    ours, theirs = cross_entropy(logits, target, weights), (plain * weights).sum()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(3 * loss, logits) for loss in (ours, theirs)), atol=1e-4, rtol=0)
