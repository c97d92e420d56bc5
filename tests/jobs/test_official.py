"""Checkpoints in the layout that the official UniMatch V2 code saves."""

import os

import numpy as np
import pytest
import timm
import torch
from builders import TINY, stored_planes
from labelmill import jobs
from labelmill.pipeline.model_files import ModelFile
from labelmill.pipeline.networks import load_network
from safetensors.torch import load_file
from torch.nn import functional as F

CHANNELS, WIDTH = (48, 96, 192, 384), 64


def official_tensors():
    shapes = {"scratch.output_conv.0": (WIDTH, WIDTH, 3, 3), "scratch.output_conv.2": (3, WIDTH, 1, 1)}
    for n, (own, side) in enumerate(zip(CHANNELS, (4, 2, 0, 3), strict=True)):
        shapes |= {f"projects.{n}": (own, 384, 1, 1), f"scratch.layer{n + 1}_rn": (WIDTH, own, 3, 3)}
        shapes |= {f"resize_layers.{n}": (own, own, side, side)} if side else {}
        units = (f"resConfUnit{unit}.conv{conv}" for unit in (1, 2) for conv in (1, 2))
        shapes |= {f"scratch.refinenet{n + 1}.{unit}": (WIDTH, WIDTH, 3, 3) for unit in units}
        shapes[f"scratch.refinenet{n + 1}.out_conv"] = (WIDTH, WIDTH, 1, 1)
    head = {f"head.{name}.weight": torch.randn(shape) / np.prod(shape[1:]) ** 0.5 for name, shape in shapes.items()}
    head |= {f"head.{name}.bias": torch.randn(shape[0]) / 9 for name, shape in shapes.items() if "_rn" not in name}
    backbone = timm.create_model("vit_small_patch14_dinov2", init_values=0.5).state_dict()
    return head | {f"backbone.{name}": x for name, x in (backbone | {"mask_token": torch.zeros(1, 384)}).items()}


@torch.no_grad()
def by_the_definition(tensors, images):
    def conv(name, x, function=F.conv2d, **options):
        weight = tensors[f"head.{name}.weight"]
        return function(x, weight, tensors.get(f"head.{name}.bias"), padding=int(weight.shape[2] == 3), **options)

    def unit(name, x):
        return x + conv(f"{name}.conv2", conv(f"{name}.conv1", x.relu()).relu())

    grid, own = [side // 14 for side in images.shape[2:]], {k[9:]: x for k, x in tensors.items() if "backbone" in k}
    table = own["pos_embed"][:, 1:].unflatten(1, (37, 37)).permute(0, 3, 1, 2)
    table = F.interpolate(table, scale_factor=[(side + 0.1) / 37 for side in grid], mode="bicubic").flatten(2).mT
    vit = timm.create_model("vit_small_patch14_dinov2", img_size=tuple(images.shape[2:]))
    vit.load_state_dict(own | {"pos_embed": torch.cat([own["pos_embed"][:, :1], table], 1)}, strict=False)
    mean, std = (torch.tensor(x).view(3, 1, 1) for x in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    taps = vit.forward_intermediates((images / 255 - mean) / std, [2, 5, 8, 11], norm=True, intermediates_only=True)
    z = [conv(f"projects.{n}", tap) for n, tap in enumerate(taps)]
    z[:2] = (conv(f"resize_layers.{n}", z[n], F.conv_transpose2d, stride=4 >> n) for n in (0, 1))
    z[3] = conv("resize_layers.3", z[3], stride=2)
    z, y = [conv(f"scratch.layer{n + 1}_rn", x) for n, x in enumerate(z)], None
    for n in (3, 2, 1, 0):
        name, size = f"scratch.refinenet{n + 1}", z[n - 1].shape[2:] if n else [8 * side for side in grid]
        y = unit(f"{name}.resConfUnit2", z[n] if y is None else y + unit(f"{name}.resConfUnit1", z[n]))
        y = conv(f"{name}.out_conv", F.interpolate(y, size, mode="bilinear", align_corners=True))
    return conv("scratch.output_conv.2", conv("scratch.output_conv.0", y).relu())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    tensors, file = official_tensors(), tmp_path_factory.mktemp("official") / "best.pth"
    assert len(tensors) == 237
    teacher = {f"module.{name}": x for name, x in tensors.items()}
    student = teacher | {"module.head.projects.0.bias": torch.ones(48)}
    torch.save(
        {"model": student, "model_ema": teacher, "optimizer": {}, "epoch": 3, "previous_best": np.float64(1)}, file
    )
    return file, tensors


@pytest.mark.parametrize("size", [(56, 98), (140, 70)])
def test_its_teacher_gives_the_official_logits(checkpoint, size):
    images = 255 * torch.rand(1, 3, *size)
    ours = load_network(ModelFile.open(checkpoint[0]))(images)
    torch.testing.assert_close(ours, by_the_definition(checkpoint[1], images), atol=1e-3, rtol=0)


def test_it_serves_as_a_model_a_teacher_and_a_start(checkpoint, sets, tmp_path):
    file, tensors = checkpoint
    assert jobs.eval(file, sets.val)["images"] == 7
    jobs.label(file, sets.pool, tmp_path / "labels")
    assert len(stored_planes(tmp_path / "labels")) == 17
    options = {"labeled": sets.labeled, "unlabeled": sets.pool, "steps": 1}
    assert jobs.train(**options, out=tmp_path / "taught", teacher=file, settings=TINY)["steps"] == 1
    started = jobs.train(**options, out=tmp_path / "started", init=file, settings={"lr": 1e-12, "batch": 2})
    assert started["encoder"] == "dinov2-small"
    weights = load_file(tmp_path / "started/last.safetensors")
    torch.testing.assert_close(weights["head.classify.weight"], tensors["head.scratch.output_conv.2.weight"])


def test_nothing_in_it_is_executed(sets, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    for content, message in (
        ({"model": Trap()}, "more than tensors"),
        ({"model": {"a": torch.ones(1)}}, "not UniMatch"),
    ):
        torch.save(content, tmp_path / "model.pth")
        with pytest.raises(jobs.UserError, match=message):
            jobs.eval(tmp_path / "model.pth", sets.val)
    assert not (tmp_path / "sprung").exists()
