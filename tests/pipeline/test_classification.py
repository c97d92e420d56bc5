"""The worked examples of classification."""

import numpy as np
import pytest
import torch
from builders import stand_in
from labelmill.pipeline.classification import losses
from labelmill.pipeline.config import Config
from labelmill.pipeline.default_recipe import Data
from labelmill.pipeline.fitting import fitted
from labelmill.pipeline.hardware import Worker
from labelmill.pipeline.loader import Batch
from labelmill.pipeline.methods.method import Step


def step_with(shares, **settings):
    config = fitted(Config(batch=2, threshold=0.95, **settings), Data(10, 32, task="classification"))
    batch = Batch({}, {"image": torch.zeros(2, 32, 32, 3, dtype=torch.uint8)}, [np.random.default_rng(0)] * 2)
    teacher = stand_in(lambda images: torch.tensor(shares).log())
    return Step(config, batch, teacher, Worker(torch.device("cpu")), torch.tensor([0.5, 0.5]).log())


def test_the_threshold_applies_after_the_alignment():
    aligned = losses.aligned(torch.tensor([[0.96, 0.04]]), torch.tensor([0.6, 0.4]), torch.tensor([0.5, 0.5]))
    assert aligned[0].tolist() == pytest.approx([16 / 17, 1 / 17])
    for align in (False, True):
        step = step_with([[0.96, 0.04], [0.24, 0.76]], align=align)
        step.memory["recent"] = torch.tensor([0.6, 0.4]).repeat(losses.WINDOW, 1)
        assert losses.pseudo_labels(step)[1].tolist() == [not align, False]


def test_the_divisor_counts_all_images():
    step = step_with([[0.99, 0.01], [0.5, 0.5]], align=False)
    term = losses.strong_term("strong", step, losses.pseudo_labels(step), 1)
    totals = [term.total(lambda _, p=p: torch.tensor([[p, 1 - p]] * 2).log(), slice(0, 2)) for p in (0.8, 0.5)]
    assert (sum(totals) / 2 / term.losses[0].divisor).item() == pytest.approx(0.22907, abs=1e-5)
