"""The segmentation network: normalisation, encoder and head."""

import torch
from torch import Tensor, nn

from .catalog import ENCODERS
from .dpt import DPT
from .encoder import Encoder
from .weights import ModelCard


class Segmenter(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        architecture = ENCODERS[card.encoder]
        self.encoder = Encoder(architecture)
        self.head = DPT(architecture.width, architecture.features, architecture.channels, len(card.classes))
        self.register_buffer("mean", 255 * torch.tensor(card.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(card.std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor, channel_scale: Tensor | None = None) -> Tensor:
        """RGB (B, 3, H, W) from 0 to 255, with sides in multiples of 14, to logits (B, K, 8H/14, 8W/14).

        `channel_scale` (B, D) multiplies the channels of all four taps between encoder and head.
        """
        taps = self.encoder(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
        if channel_scale is not None:
            taps = [tap * channel_scale[:, :, None, None] for tap in taps]
        return self.head(taps)
