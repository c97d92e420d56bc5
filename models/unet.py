"""The small U-Net of semi-supervised medical segmentation, as an encoder and a head."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .dpt import resize
from .encoder import Encoder

WIDTHS = [16, 32, 64, 128, 256]
DROPOUT = (0.05, 0.1, 0.2, 0.3, 0.5)


def _block(before: int, after: int, dropout: float = 0) -> nn.Module:
    def layers(width: int) -> list[nn.Module]:
        return [nn.Conv2d(width, after, 3, padding=1), nn.BatchNorm2d(after), nn.LeakyReLU(inplace=True)]

    return nn.Sequential(*layers(before), nn.Dropout(dropout), *layers(after))


class UNetEncoder(Encoder):
    def __init__(self, channels: int, is_pooled: bool) -> None:
        super().__init__()
        self.widths, self._is_pooled = WIDTHS[-1:] if is_pooled else WIDTHS, is_pooled
        self.down = nn.ModuleList(map(_block, [channels, *WIDTHS[:-1]], WIDTHS, DROPOUT))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = []
        for block in self.down:
            maps.append(block(F.max_pool2d(maps[-1], 2) if maps else images))
        return [maps[-1].mean((2, 3), keepdim=True)] if self._is_pooled else maps


class UNetHead(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.width = widths[0]
        self.reduce = nn.ModuleList(nn.Conv2d(coarser, own, 1) for own, coarser in pairwise(widths))
        self.join = nn.ModuleList(_block(2 * own, own) for own in widths[:-1])
        self.classify = nn.Conv2d(widths[0], classes, 3, padding=1)

    def forward(self, taps: Sequence[Tensor]) -> Tensor:
        x = taps[-1]
        for level in reversed(range(len(self.join))):
            x = self.join[level](torch.cat([taps[level], resize(self.reduce[level](x), taps[level].shape[2:])], 1))
        return x
