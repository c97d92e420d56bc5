"""AugSeg's worked examples."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from builders import scene
from labelmill.pipeline import colours
from labelmill.pipeline.methods import augseg
from labelmill.pipeline.segmentation.losses import pixel_term
from labelmill.pipeline.segmentation.pseudo_labels import Guess, entropy_of


def test_an_images_sureness():
    first = torch.tensor([[[0.9, 0.5, 0.3]]])
    guess = Guess(None, first, entropy_of(torch.stack([first, 1 - first], 1)), first > 0.4)
    assert augseg.sureness(guess, 2).item() == pytest.approx(0.23895, abs=1e-5)


def test_the_divisor_counts_every_pixel():
    target = torch.tensor([[[0, 1, 255, 255]]], dtype=torch.uint8)
    step = SimpleNamespace(config=SimpleNamespace(dice=False), compiled=False, dropout=lambda *_: {})
    term = pixel_term("u", step, target, target, torch.ones_like(target), 1)
    logits = torch.tensor([0.8, 0.2]).log().view(1, 2, 1, 1).expand(1, 2, 1, 4)
    assert (term.total(lambda _: logits, slice(0, 1)) / term.losses[0].divisor).item() == pytest.approx(
        0.4581, abs=1e-4
    )


def test_labels_reach_the_student_only_where_both_boxes_meet():
    unlabeled, labeled = (torch.tensor(own).view(2, 1, 1).expand(2, 1, 4) for own in ([1, 2], [11, 12]))
    small, large = ([(slice(0, 1), columns)] * 2 for columns in (slice(0, 2), slice(1, 3)))
    injects = torch.tensor([0.5, 0.5]) > torch.tensor([0, 1])
    assert augseg.mixed(unlabeled, labeled, injects, [1, 0], small, large)[:, 0].tolist() == [
        [1, 2, 2, 1],
        [2, 12, 1, 2],
    ]


def test_a_box_and_two_operations():
    assert augseg.centred_box(8, 0.75, (7, 7)) == (slice(5, 8), slice(5, 8))
    values = torch.tensor([[[200, 100, 7]]], dtype=torch.uint8)
    posterised = colours.AUGSEG[7](values, SimpleNamespace(integers=lambda *_: 4))
    solarised = colours.AUGSEG[8](values, SimpleNamespace(integers=lambda *_: 128))
    assert (posterised.flatten().tolist(), solarised.flatten().tolist()) == ([192, 96, 0], [55, 100, 7])


def test_eleven_operations_that_all_differ_and_leave_their_input_alone():
    image = torch.from_numpy(scene(0)[0]).permute(2, 0, 1).contiguous()
    results = {operation(image, np.random.default_rng(1)).numpy().tobytes() for operation in colours.AUGSEG}
    assert len(results) == len(colours.AUGSEG) == 11
    assert np.array_equal(image.permute(1, 2, 0), scene(0)[0])
