"""The DPT head: four encoder maps to features at twice the resolution of the finest, or 8/14 of DINOv2's image."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

# By the widest encoder that they serve: the head's width, and each tap's after its projection.
SIZES = {
    32: (16, (16, 16, 32, 32)),
    512: (64, (48, 96, 192, 384)),
    768: (128, (96, 192, 384, 768)),
    1024: (256, (256, 512, 1024, 1024)),
    1536: (384, (1536,) * 4),
}


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear with aligned corners, as everywhere in this network."""
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=True)


class ResidualUnit(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(self.conv1(x.relu()).relu_())


class Fusion(nn.Module):
    """Joins a tap to the coarser stage's result, and enlarges it. The coarsest stage has nothing to join."""

    def __init__(self, width: int, joins: bool) -> None:
        super().__init__()
        self.lateral = ResidualUnit(width) if joins else None
        self.refine = ResidualUnit(width)
        self.project = nn.Conv2d(width, width, 1)

    def forward(self, tap: Tensor, coarser: Tensor | None, size: Sequence[int]) -> Tensor:
        x = coarser + self.lateral(tap) if self.lateral else tap
        # A 1×1 convolution commutes with a bilinear resize, so it runs first, on a quarter of the pixels.
        return resize(self.project(self.refine(x)), size)


class DPT(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int, is_flat: bool) -> None:
        """A transformer's maps are all of one size, and are made into a pyramid first."""
        super().__init__()
        widest = max(widths) if is_flat else min(max(widths), 768)
        features, channels = next((own for most, own in SIZES.items() if widest <= most), SIZES[1536])
        self.width = features
        rescales = [
            nn.ConvTranspose2d(channels[0], channels[0], 4, stride=4),
            nn.ConvTranspose2d(channels[1], channels[1], 2, stride=2),
            nn.Identity(),
            nn.Conv2d(channels[3], channels[3], 3, stride=2, padding=1),
        ]
        self.reassemble = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, inner, 1), rescale, nn.Conv2d(inner, features, 3, padding=1, bias=False))
            for width, inner, rescale in zip(
                widths, channels, rescales if is_flat else [nn.Identity()] * 4, strict=True
            )
        )
        self.fuse = nn.ModuleList(Fusion(features, joins=stage < 3) for stage in range(4))
        self.finish = nn.Sequential(nn.Conv2d(features, features, 3, padding=1), nn.ReLU(inplace=True))
        self.classify = nn.Conv2d(features, classes, 1)

    def forward(self, taps: Sequence[Tensor]) -> Tensor:
        maps = [reassemble(tap) for reassemble, tap in zip(self.reassemble, taps[-4:], strict=True)]
        sizes = [[2 * side for side in maps[0].shape[-2:]], *(finer.shape[-2:] for finer in maps[:3])]
        x = None
        for stage in (3, 2, 1, 0):
            x = self.fuse[stage](maps[stage], x, sizes[stage])
        return self.finish(x)
