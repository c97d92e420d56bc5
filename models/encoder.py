"""DINOv2 from timm, tapped at four blocks, for images of any size."""

import math
from typing import cast

import timm
import torch
from huggingface_hub import hf_hub_download
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from .catalog import PATCH, Architecture


def fetch_pretrained(architecture: Architecture) -> str | None:
    """The path of the encoder's pretrained weights in the hub's cache, which downloads them once."""
    return None if architecture.changes else hf_hub_download(f"timm/{architecture.timm_name}", "model.safetensors")


class Encoder(nn.Module):
    """Its weights are not initialised: they come from the pretrained file, a checkpoint or `initialise`."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        with torch.device("meta"):  # timm's random start takes seconds and would be overwritten
            vit = timm.create_model(architecture.timm_name, weight_init="skip", **(architecture.changes or {}))
        self.vit = cast(VisionTransformer, vit.to_empty(device=torch.get_default_device()))
        self.architecture = architecture

    def initialise(self) -> None:
        if path := fetch_pretrained(self.architecture):
            self.vit.load_state_dict(timm.models.load_state_dict(path))
        else:
            fresh = timm.create_model(self.architecture.timm_name, **(self.architecture.changes or {}))
            self.vit.load_state_dict(fresh.state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        """Normalised (B, 3, H, W) to four channels-last maps of (B, D, H/14, W/14)."""
        vit = self.vit
        assert vit.pos_embed is not None and vit.cls_token is not None
        patches = cast(nn.Conv2d, vit.patch_embed.proj)(images)
        grid = (images.shape[2] // PATCH, images.shape[3] // PATCH)
        tokens = patches.flatten(2).transpose(1, 2) + resample_positions(vit.pos_embed[:, 1:], grid)
        tokens = torch.cat([(vit.cls_token + vit.pos_embed[:, :1]).expand(len(images), -1, -1), tokens], dim=1)
        taps = []
        for number, block in enumerate(vit.blocks):
            tokens = block(tokens)
            if number in self.architecture.taps:
                taps.append(vit.norm(tokens[:, 1:]).unflatten(1, grid).permute(0, 3, 1, 2))
        return taps


def resample_positions(table: Tensor, grid: tuple[int, int]) -> Tensor:
    """(1, side², D) to (1, rows · columns, D) as DINOv2 does it. timm antialiases and has no 0.1 offset."""
    side = math.isqrt(table.shape[1])
    if grid == (side, side):
        return table
    square = table.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    scale = ((grid[0] + 0.1) / side, (grid[1] + 0.1) / side)
    return F.interpolate(square, scale_factor=scale, mode="bicubic").flatten(2).transpose(1, 2)
