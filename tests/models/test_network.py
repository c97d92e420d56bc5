import pytest
import timm
import torch
from labelmill.models import attention
from labelmill.models.catalog import ENCODERS
from labelmill.models.dinov2 import Dinov2, resample_positions
from labelmill.models.segmenter import Segmenter
from labelmill.models.weights import ModelCard
from torch.nn import functional as F


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("size", "encoder", "head", "per_class"),
    [
        ("small", 22_056_576, 2_737_696, 65),
        ("base", 86_580_480, 10_945_600, 129),
        ("large", 304_368_640, 31_205_120, 257),
        ("giant", 1_136_480_768, 122_259_840, 385),
    ],
)
def test_parameter_counts_are_the_published_ones_less_the_unused(size, encoder, head, per_class):
    with torch.device("meta"):
        network = Segmenter(ModelCard("segmentation", f"dinov2-{size}", list("abcdefg"), 518))
    width, features = network.encoder.widths[0], per_class - 1
    mask_token, unused_residual_unit = width, 2 * (9 * features * features + features)
    assert count(network.encoder) == encoder - mask_token
    assert count(network.head) == head + 7 * per_class - unused_residual_unit


def test_positions_worked_example():
    table = torch.arange(37.0).repeat_interleave(37).view(1, -1, 1)
    rows = resample_positions(table, (18, 18)).view(18, 18)[:, 0]
    assert [rows[0].item(), rows[-1].item()] == pytest.approx([0.42715, 35.35924], abs=2e-5)


@pytest.mark.parametrize("grid", [(1, 1), (16, 16), (37, 20), (57, 90)])
def test_positions_match_torch_bicubic(grid):
    table = torch.randn(1, 37 * 37, 5, generator=torch.Generator().manual_seed(0))
    square = table.unflatten(1, (37, 37)).permute(0, 3, 1, 2)
    expected = F.interpolate(square, scale_factor=[(g + 0.1) / 37 for g in grid], mode="bicubic")
    torch.testing.assert_close(resample_positions(table, grid), expected.flatten(2).mT, atol=1e-4, rtol=0)
    assert torch.equal(resample_positions(table, (37, 37)), table)


def test_every_parameter_gets_a_gradient():
    network = Segmenter(ModelCard("segmentation", "tiny-untrained", list("abc"), 42))
    network.encoder.initialise()
    logits = network(torch.randint(256, (2, 3, 42, 70), dtype=torch.uint8))
    logits.square().sum().backward()
    assert logits.shape == (2, 3, 24, 40)
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_pretrained_taps_match_timm(pretrained):
    encoder = Dinov2(ENCODERS["dinov2-small"])
    encoder.initialise(pretrained)
    reference = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True)
    image = torch.randn(1, 3, 518, 518, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = reference.forward_intermediates(image, [2, 5, 8, 11], norm=True, intermediates_only=True)
        torch.testing.assert_close(encoder(image), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("block_scores", [1 << 21, 2 * 150**2, 5000])
def test_blocked_attention_and_its_gradient_match_torchs(block_scores, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_SCORES", block_scores)
    torch.manual_seed(0)
    inputs, weights = [(torch.randn(5, 150, 16) + 1).requires_grad_() for _ in range(3)], torch.randn(5, 150, 16)
    outputs = (attention.blocked_attention(*inputs), F.scaled_dot_product_attention(*inputs))
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, inputs, weights)) for x in outputs], atol=1e-4, rtol=0)
