"""U2PL's worked examples."""

import math
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from labelmill.pipeline.hardware import Worker
from labelmill.pipeline.methods import u2pl
from labelmill.pipeline.queues import ClassQueues
from labelmill.pipeline.sampling import step_slots
from labelmill.pipeline.segmentation.pseudo_labels import entropy_of
from torch.nn import functional as F

CPU = torch.device("cpu")


@pytest.mark.parametrize(("alpha", "kept", "lowest", "loss"), [(0.2, 4, 1, 0.86643), (0.5, 2, 3, 1.73287)])
def test_the_reliable_pixels_and_their_weight(alpha, kept, lowest, loss):
    first = torch.tensor([[[0.99, 0.9, 0.8, 0.7, 0.5, 1.0]]])
    entropy, valid = entropy_of(torch.stack([first, 1 - first], 1)), first < 1
    assert entropy[valid].tolist() == pytest.approx([0.05600, 0.32508, 0.50040, 0.61086, 0.69315], abs=1e-5)
    low, reliable = u2pl.partition(entropy, valid, alpha)
    assert reliable.flatten().tolist() == [True] * kept + [False] * (6 - kept)
    assert low.sum() == lowest
    assert (u2pl.adaptive_weights(reliable, valid, 1).sum() / 5 * math.log(2)).item() == pytest.approx(loss, abs=1e-5)


def test_equal_entropies_and_all_padding_add_zero():
    for valid in (torch.ones(1, 2, 2, dtype=torch.bool), torch.zeros(1, 2, 2, dtype=torch.bool)):
        reliable = u2pl.partition(torch.ones(1, 2, 2), valid, 0.2)[1]
        assert u2pl.adaptive_weights(reliable, valid, 1).sum() == 0


@pytest.mark.parametrize(("ids", "expected"), [((0, 1), 0.23954), ((0, 2), 0.23954), ((1, 1), 0)])
def test_the_contrastive_loss_does_not_depend_on_class_ids(ids, expected):
    """Two images of one pixel, each of which is the other's negative."""
    features, classes = torch.eye(2, 256)[:, None], F.one_hot(torch.tensor(ids), 3).float()
    sums, negatives = (
        classes.T @ F.pad(features[:, 0], (0, 1), value=1),
        torch.cat([features, classes.flip(0)[:, None]], 2),
    )
    seen = u2pl.Seen(torch.tensor(ids)[:, None], classes.sum(0), sums, negatives)
    nothing = u2pl.Seen(torch.full((2, 1), 3), *(0 * own for own in seen[1:]))

    def represent(features, side):
        return features

    represent.project, rngs = lambda x: x, [np.random.default_rng(slot) for slot in range(2)]
    network = SimpleNamespace(represent=represent)
    step = SimpleNamespace(worker=Worker(CPU), log_prior=torch.zeros(3), average=network, memory={})
    step.config = SimpleNamespace(queue=10, crop=4, anchors=3, negatives=2, contrast_weight=0.1)
    step.batch = SimpleNamespace(slots=step_slots(2, 2, 2, 0, 1), rngs=rngs, labeled_rngs=rngs)
    contrast = u2pl.Contrast(step, [seen, nothing])
    total = sum(contrast.total(network, features, stream, slice(0, 2)) for stream in (0, 1))
    assert (total / contrast.loss.divisor).item() == pytest.approx(expected, abs=1e-4)


def test_which_queues_a_pixel_joins():
    shares = torch.tensor([0.30, 0.25, 0.20, 0.15, 0.10])
    assert u2pl.negative_for(shares, None).nonzero().flatten().tolist() == [3, 4]
    assert u2pl.negative_for(shares, torch.tensor(0)).nonzero().flatten().tolist() == [1, 2]
    assert u2pl.negative_for(torch.tensor([0.4, 0.6]), None).tolist() == [True, False]
    each_its_own = u2pl.negative_for(shares[:3].expand(2, 1, 3), torch.tensor([[1], [2]]))
    assert (~each_its_own).int().flatten(1).tolist() == [[0, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize("seed", range(5))
def test_queues_hold_each_classes_latest_features(seed):
    rng, memory, plain = np.random.default_rng(seed), {}, [deque(maxlen=7) for _ in range(3)]
    for step in range(6):
        numbers, flags = 1 + 5 * step + torch.arange(5.0), torch.from_numpy(rng.random((5, 3)) < [0.9, 0.4, 0.1])
        queues = ClassQueues(memory, 3, 7, CPU)
        queues.push(numbers[:, None].expand(5, 256), flags)
        drawn = queues.draw(torch.arange(3), torch.linspace(0, 0.999, 50).expand(3, 50))[..., 0]
        for own, queue, flag in zip(drawn, plain, flags.T, strict=True):
            queue.extend(numbers[flag].tolist())
            assert set(own.tolist()) - {0} == set(queue)


def test_a_groups_boxes_cover_half_of_the_crop_or_none_of_it():
    groups = [u2pl.half_boxes(100, 2, np.random.default_rng(seed)) for seed in range(200)]
    assert 80 < sum(boxes == [None, None] for boxes in groups) < 120
    areas = [np.ones((100, 100))[box].sum() for boxes in groups if boxes[0] for box in boxes]
    assert areas == pytest.approx([5000] * len(areas), abs=50)
