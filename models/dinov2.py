"""DINOv2 from timm, tapped at four blocks, for images of any size."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import timm
import torch
from safetensors.torch import load_file
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Attention
from .catalog import Architecture
from .encoder import Encoder, tapped_blocks


class Dinov2(Encoder):
    """Its weights are not initialised: they come from the pretrained file, a checkpoint or `initialise`."""

    is_flat = True

    def __init__(self, architecture: Architecture, is_pooled: bool = False) -> None:
        super().__init__()
        with torch.device("meta"):  # timm's random start takes seconds and would be overwritten
            vit = timm.create_model(architecture.timm_name, weight_init="skip", **architecture.arguments)
        self.vit = cast(VisionTransformer, vit.to_empty(device=torch.get_default_device()))
        self.architecture, self._is_pooled = architecture, is_pooled
        self.widths = [2 * self.vit.embed_dim] if is_pooled else [self.vit.embed_dim] * 4
        for block in self.vit.blocks:
            block.attn = Attention(cast(Any, block.attn))

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return list(self.vit.blocks)

    def initialise(self, pretrained: Path | str | None = None) -> None:
        if pretrained:
            self.vit.load_state_dict(load_file(pretrained))
        else:
            fresh = timm.create_model(self.architecture.timm_name, **self.architecture.arguments)
            self.vit.load_state_dict(fresh.state_dict())

    def freeze(self, share: float) -> None:
        """Stop training this share of the blocks, from the first on, and all that comes before them."""
        frozen = int(share * len(self.vit.blocks))
        self.requires_grad_(not frozen)
        for part in (*self.vit.blocks[frozen:], self.vit.norm) if share < 1 else ():
            part.requires_grad_()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Normalised (B, 3, H, W) to four channels-last maps of (B, D, H/14, W/14).

        Pooled, to the class token beside the mean of the patches.
        """
        vit = self.vit
        positions, class_token = cast(Tensor, vit.pos_embed), cast(Tensor, vit.cls_token)
        patches = cast(nn.Conv2d, vit.patch_embed.proj)(images)
        grid = (patches.shape[2], patches.shape[3])
        tokens = patches.flatten(2).transpose(1, 2) + resample_positions(positions[:, 1:], grid)
        tokens = torch.cat([(class_token + positions[:, :1]).expand(images.shape[0], -1, -1), tokens], dim=1)
        taps, tapped = [], [] if self._is_pooled else tapped_blocks(len(vit.blocks))
        for number, block in enumerate(vit.blocks):
            recomputes = self.recomputes and tokens.requires_grad
            tokens = cast(Tensor, checkpoint(block, tokens, use_reentrant=False) if recomputes else block(tokens))
            if number in tapped:
                taps.append(vit.norm(tokens[:, 1:]).unflatten(1, grid).permute(0, 3, 1, 2))
        if self._is_pooled:
            tokens = vit.norm(tokens)
            return [torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)[:, :, None, None]]
        return taps


def resample_positions(table: Tensor, grid: tuple[int, int]) -> Tensor:
    """(1, side², D) to (1, rows · columns, D) as DINOv2 does it. timm antialiases and has no 0.1 offset.

    It is a bicubic resize by (cells + 0.1) / side, written as two products. Unlike `interpolate` with a scale
    factor, they export to ONNX for any grid.
    """
    side = math.isqrt(table.shape[1])
    numbers = [torch.arange(cells, device=table.device, dtype=torch.float32) for cells in grid]
    # On its own grid the table is used as it is, and without the offset the products are identities.
    offset = 0.1 * ((numbers[0][-1] != side - 1) | (numbers[1][-1] != side - 1))
    with torch.autocast(table.device.type, enabled=False):
        rows, columns = (_bicubic((cells + 0.5) * side / (cells[-1] + 1 + offset) - 0.5, side) for cells in numbers)
        return (columns @ (rows @ table.reshape(side, -1)).unflatten(1, (side, -1))).flatten(0, 1)[None]


def _bicubic(sources: Tensor, side: int) -> Tensor:
    """(N, side) weights that sample at `sources`, with torch's kernel (a = -0.75) and the border repeated."""
    taps = torch.arange(-2, side + 2, device=sources.device)
    x = (sources[:, None] - taps).abs().clamp(max=2)
    weights = torch.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
    return weights @ (taps.clamp(0, side - 1)[:, None] == taps[2:-2]).float()
