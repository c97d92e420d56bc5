"""What all networks share: normalisation and an encoder, chosen by the model's card."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .dinov2 import Dinov2
from .dpt import resize
from .encoder import Encoder
from .timm_encoder import TimmEncoder
from .unet import UNetEncoder
from .weights import ModelCard

LEAST_SIDE = 32  # for an encoder without patches


def make_encoder(card: ModelCard, is_pooled: bool, stride: int) -> Encoder:
    own = card.architecture
    if own.family == "dinov2":
        return Dinov2(own, is_pooled)
    if own.family == "unet":
        return UNetEncoder(1 if card.channels == 1 else 3, is_pooled)
    return TimmEncoder(own, card.crop, stride, is_pooled)


def rescaled(images: Tensor, scale: float, patch: int) -> Tensor:
    """(B, C, H, W) as floats, at the nearest size that holds whole patches."""
    least = patch if patch > 1 else LEAST_SIDE
    size = tuple(max(least, patch * int(side * scale / patch + 0.5)) for side in images.shape[-2:])
    return images.float() if size == images.shape[-2:] else resize(images.float(), size)


def dropped(maps: Sequence[Tensor], scale: Tensor | None) -> list[Tensor]:
    """`scale` (B, 1 or one for each map, the widest map's channels) multiplies each map's channels."""
    if scale is None:
        return list(maps)
    factors = scale.expand(-1, len(maps), -1)
    return [own * factors[:, n, : own.shape[1], None, None].to(own.dtype) for n, own in enumerate(maps)]


class Network(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, card: ModelCard, is_pooled: bool = False, stride: int = 32) -> None:
        super().__init__()
        own = card.architecture
        self.encoder = make_encoder(card, is_pooled, stride)
        self.classes, self.channels, self.patch = len(card.classes), card.channels, own.patch
        count = 1 if own.family == "unet" and card.channels == 1 else 3  # for the others, grey becomes RGB
        self.register_buffer("mean", 255 * torch.tensor(own.mean[:count]).float().view(-1, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(own.std[:count]).float().view(-1, 1, 1), persistent=False)

    def taps(self, images: Tensor) -> list[Tensor]:
        """The encoder's maps of (B, C, H, W) from 0 to 255. For two dates, how far theirs lie apart."""
        if self.channels != 6:
            return self._encode(images)
        dates = self._encode(torch.cat([images[:, :3], images[:, 3:]]))
        return [(both[: images.shape[0]] - both[images.shape[0] :]).abs() for both in dates]

    def _encode(self, images: Tensor) -> list[Tensor]:
        return self.encoder(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
