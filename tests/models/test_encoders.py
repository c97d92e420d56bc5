"""The networks beside DINOv2 with DPT."""

import json

import pytest
import timm
import torch
from labelmill.models.catalog import ENCODERS, fetch_pretrained, find_architecture
from labelmill.models.classifier import Classifier
from labelmill.models.detector import Detector
from labelmill.models.roi_align import roi_align
from labelmill.models.segmenter import Segmenter
from labelmill.models.weights import ModelCard
from safetensors.torch import save_file
from torchvision import ops

SMALL = {"depth": 4, "embed_dim": 32, "num_heads": 2}
FAMILIES = {
    "test_resnet": {},
    "test_convnext": {},
    "test_efficientnet": {},
    "test_vit": {},
    "vit_small_patch16_dinov3": SMALL,
    "beit_base_patch16_224": SMALL,
    "samvit_base_patch16": SMALL | {"global_attn_indexes": [1, 3]},
    "swin_tiny_patch4_window7_224": {"embed_dim": 12, "depths": [1, 1, 1, 1]},
}


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def card(encoder, classes=3, crop=64, **fields):
    own = None if encoder in ENCODERS else find_architecture(encoder)._asdict()
    return ModelCard("segmentation", encoder, ["c"] * classes, crop, timm=json.loads(json.dumps(own)), **fields)


@pytest.mark.parametrize(
    ("encoder", "own", "total"), [("resnet50s", 23_631_808, 40_475_957), ("resnet101s", 42_623_936, 59_468_085)]
)
def test_deeplab_has_the_published_parameter_counts(encoder, own, total):
    with torch.device("meta"):
        network = Segmenter(card(encoder, 21, head="deeplabv3plus"))
    assert (count(network.encoder), count(network)) == (own, total)


@pytest.mark.parametrize(
    ("encoder", "stride", "side"), [("resnet18", 8, 41), ("resnet18", 16, 21), ("xception65", 16, 21)]
)
def test_deeplab_keeps_its_output_stride(encoder, stride, side):
    with torch.device("meta"):
        taps = Segmenter(card(encoder, head="deeplabv3plus", stride=stride)).taps(torch.zeros(2, 3, 321, 321))
    assert (taps[0].shape[2], taps[-1].shape[2]) == (81, side)


def test_the_unet_has_the_published_parameter_count():
    assert count(Segmenter(card("unet", 4, head="unet", channels=1))) == 1_813_764


@pytest.mark.parametrize("name", FAMILIES)
def test_a_timm_folder_serves_every_head_and_task_at_any_size(name, tmp_path):
    theirs = timm.create_model(name, **FAMILIES[name]).eval()
    save_file({key: x.contiguous() for key, x in theirs.state_dict().items()}, tmp_path / "model.safetensors")
    saved = {
        "architecture": name,
        "model_args": FAMILIES[name],
        "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3},
    }
    (tmp_path / "config.json").write_text(json.dumps(saved))
    folder, images = str(tmp_path), 255 * torch.rand(2, 3, 96, 160)
    networks = [Segmenter(card(folder, head=head)) for head in ("dpt", "deeplabv3plus")]
    networks += [Classifier(card(folder)), Detector(card(folder))]
    for network in networks:
        network.encoder.initialise(fetch_pretrained(folder))
        first = next(x for x in network.encoder.parameters() if x.ndim == 4 and x.shape[1] == 3)
        assert any(torch.equal(first, x) for x in theirs.parameters())
        assert network.mean.flatten().tolist() == [127.5] * 3
    for network in networks[:3]:
        network.encoder.recomputes = True
        logits = network(images)
        logits.square().sum().backward()
        assert logits.shape[:2] == (2, 3)
        assert logits.isfinite().all()
    assert [own.shape[2:] for own in networks[3].pyramid(images)[0]] == [(12, 20), (6, 10), (3, 5), (2, 3), (1, 2)]


def test_the_halved_pyramid_has_the_same_shapes():
    network, images = Detector(card("test_resnet", head="deeplabv3plus")), torch.zeros(1, 3, 160, 160)
    assert network.taps(images)[-1].shape[2:] == (5, 5)
    whole, halved = network.pyramid(images)[0], network.pyramid(images[..., ::2, ::2], is_halved=True)[0]
    assert [own.shape for own in whole] == [own.shape for own in halved]


def test_swapping_the_dates_changes_nothing():
    network, images = Segmenter(card("unet", 2, head="unet", channels=6)).eval(), 255 * torch.rand(2, 6, 32, 48)
    torch.testing.assert_close(network(images), network(images.roll(3, 1)))
    assert not network.taps(images[:, :3].repeat(1, 2, 1, 1))[0].any()


def test_roi_align_and_its_gradient_are_torchvisions():
    torch.manual_seed(0)
    strides = (8, 16, 32, 64)
    maps = [torch.randn(2, 5, 512 // stride, 640 // stride, requires_grad=True) for stride in strides]
    sides, images = torch.tensor([3, 50, 111, 113, 230, 460, 500.0]), torch.tensor([0, 1, 1, 0, 1, 0, 1])
    corners = torch.rand(7, 2) * (512 - sides[:, None])
    boxes, levels = torch.cat([corners, corners + sides[:, None]], 1), (0, 0, 0, 1, 2, 3, 3)
    rows = torch.column_stack([images, boxes])[:, None]
    pooled = [
        ops.roi_align(maps[n], row, 7, 1 / strides[n], 2, aligned=True) for row, n in zip(rows, levels, strict=True)
    ]
    outputs = (roi_align(maps, strides, boxes, images), torch.cat(pooled).permute(0, 2, 3, 1).flatten(1))
    weights = torch.randn(outputs[0].shape)
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, maps, weights)) for x in outputs], atol=1e-4, rtol=0)
