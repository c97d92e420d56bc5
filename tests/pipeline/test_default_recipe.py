import numpy as np
import pytest
import torch
from builders import PLAIN, stand_in
from labelmill.jobs.settings import read_recipe
from labelmill.pipeline import probe
from labelmill.pipeline.config import Config
from labelmill.pipeline.default_recipe import Data
from labelmill.pipeline.fitting import fitted
from labelmill.pipeline.hardware import Worker
from labelmill.pipeline.loader import Batch
from labelmill.pipeline.methods.method import Step
from labelmill.pipeline.segmentation import views
from labelmill.pipeline.segmentation.pseudo_labels import pseudo_labels
from labelmill.pipeline.stability import agreement, stability
from scipy.optimize import minimize
from scipy.special import log_softmax


def test_a_long_run_is_the_published_one():
    data = Data(114_590, 518, 3697)
    published = fitted(Config.parse(read_recipe("unimatch-v2-coco"), "train"), data)
    default = fitted(Config(encoder="dinov2-base", batch=16, min_steps=1, inference="whole"), data)
    assert default == published.model_copy(update={"adapt": True})


def test_what_suits_short_runs_fades_with_steps_and_labels():
    short, middling = (fitted(Config(steps=steps), Data(1000, 360, 20)) for steps in (400, 5000))
    assert (short.ema, short.burn_in, short.crop, short.probe) == (0.95, 200, 350, True)
    assert short.balance > middling.balance > 0
    assert short.teacher_scale > middling.teacher_scale > 1
    assert short.threshold < middling.threshold < 0.95
    assert fitted(Config(steps=400), Data(1000, 360, 5000)).balance < short.balance


def test_the_probe_is_logistic_regression():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 300, p=[0.7, 0.2, 0.1])
    features, prior = 5 + 3 * (np.eye(3, 4)[labels] + rng.normal(size=(300, 4))), np.log([0.7, 0.2, 0.1, 1e-5])
    inputs = np.column_stack([(features - features.mean(0)) / features.std(0), np.ones(300)])

    def loss(flat):
        weights = flat.reshape(5, 4)
        penalty = probe.DECAY * ((weights[:4] ** 2).sum() + 0.01 * (weights[4] ** 2).sum())
        return penalty - log_softmax(inputs @ weights + prior, 1)[np.arange(300), labels].mean()

    expected = np.exp(log_softmax(inputs @ minimize(loss, np.zeros(20)).x.reshape(5, 4) + prior, 1))
    tensors = [torch.tensor(x, dtype=torch.float32) for x in (features, np.eye(4)[labels], prior)]
    np.testing.assert_allclose(probe.fit(*tensors)(tensors[0]).softmax(1), expected, atol=5e-3)


def test_coverage_tells_an_unrelated_pool():
    torch.manual_seed(0)
    labeled, pool = torch.randn(60, 16), torch.randn(200, 16)
    assert probe.coverage(labeled, pool) == pytest.approx(1, abs=0.2)
    assert probe.coverage(labeled + 1, pool - 1) < 0.1


@pytest.mark.parametrize("steer", [False, True])
def test_a_drifting_teacher_is_steered_back(steer):
    """Class 1 starts with half of the pixels, and the teacher then turns against it."""
    config = fitted(Config(**PLAIN | {"steer": steer}, steps=100, burn_in=0, batch=2, threshold=0), Data(10, 28))
    view = {"image": torch.zeros(2, 56, 56, 3), "mask": torch.zeros(2, 56, 56, dtype=torch.uint8)}
    ramp, memory = torch.linspace(-3, 3, 56).expand(2, 56, 56), {}
    for number in range(100):
        logits = torch.stack([0 * ramp, ramp - 3 * (number >= 20)], dim=1)
        step = Step(
            config, Batch({}, view), stand_in(lambda _, x=logits: x), Worker(ramp.device), torch.zeros(2), number
        )
        step.memory = memory
        share = pseudo_labels(step).target.float().mean()
    assert 0.1 < share < 0.25 if steer else share < 0.02


def test_stability_on_the_worked_examples():
    first, last = np.uint8([0, 0, 0, 1]), np.uint8([0, 0, 1, 1])
    assert stability([first, last, last]) == pytest.approx(0.79167, abs=1e-5)
    background = np.zeros(100, np.uint8)
    assert agreement(background, background) == 1
    assert agreement(background, np.uint8([1] + [0] * 99)) == pytest.approx(0.495)


def test_cutout_ignores_exactly_the_pixels_that_it_replaces(monkeypatch):
    monkeypatch.setattr(views, "recolour", lambda image, rng: image - 1.0)
    images, targets = torch.zeros(40, 3, 28, 28), torch.ones(40, 28, 28, dtype=torch.uint8)
    cut, kept = views.cutout_view(images, targets, [np.random.default_rng(slot) for slot in range(40)])
    assert torch.equal(cut[:, 0] >= 0, kept == 255)
    assert 10 < (kept == 255).flatten(1).any(1).sum() < 30
    assert (targets == 1).all()
