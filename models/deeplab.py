"""The DeepLabV3+ head: atrous pyramid pooling on the last map, joined with the first."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.segmentation.deeplabv3 import ASPP
from torchvision.ops import Conv2dNormActivation

from .dpt import resize

SKIP = 48


class DeepLab(nn.Module):
    width = 256

    def __init__(self, widths: Sequence[int], classes: int, stride: int) -> None:
        super().__init__()
        self.pyramid = ASPP(widths[-1], [rate * 16 // stride for rate in (6, 12, 18)], self.width)
        del self.pyramid.project[-1]  # torchvision's dropout
        self.skip = Conv2dNormActivation(widths[0], SKIP, 1)
        self.fuse = nn.Sequential(*(Conv2dNormActivation(own, self.width) for own in (SKIP + self.width, self.width)))
        self.classify = nn.Conv2d(self.width, classes, 1)

    def forward(self, taps: Sequence[Tensor]) -> Tensor:
        return self.fuse(torch.cat([self.skip(taps[0]), resize(self.pyramid(taps[-1]), taps[0].shape[2:])], 1))
