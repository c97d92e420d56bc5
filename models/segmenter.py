"""The segmentation network: normalisation, encoder and head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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
        self.classes = len(card.classes)
        self.probe = nn.Conv2d(architecture.width, self.classes, 1).requires_grad_(False) if card.probe else None
        self.register_buffer("mean", 255 * torch.tensor(card.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(card.std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor, channel_scale: Tensor | None = None) -> Tensor:
        """RGB (B, 3, H, W) from 0 to 255, with sides in multiples of 14, to logits (B, K, 8H/14, 8W/14).

        `channel_scale` (B, D) multiplies the channels of all four taps between encoder and head.
        """
        return self.decode(self.taps(images), channel_scale)

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and each image's embedding (B, D): the mean of its last layer's patches."""
        taps = self.taps(images)
        return self.decode(taps), taps[-1].float().mean((2, 3))

    def taps(self, images: Tensor) -> list[Tensor]:
        return self.encoder(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))

    def decode(self, taps: list[Tensor], channel_scale: Tensor | None = None) -> Tensor:
        logits = self.head(taps if channel_scale is None else [tap * channel_scale[:, :, None, None] for tap in taps])
        if self.probe is not None:
            logits = logits + F.interpolate(self.probe(taps[-1]), logits.shape[-2:], mode="bilinear")
        return logits

    @torch.no_grad()
    def start_from(self, linear: nn.Linear) -> None:
        """Predict as this classifier of the last tap does, with a head that adds nothing yet."""
        assert self.probe is not None
        self.probe.load_state_dict({"weight": linear.weight[:, :, None, None], "bias": linear.bias})
        for parameter in self.head.classify[-1].parameters():
            parameter.zero_()
