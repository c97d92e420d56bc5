"""What every encoder offers: maps at a few depths, and blocks that can be frozen, compiled or recomputed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from torch import Tensor, nn

_NORMS = nn.modules.batchnorm._BatchNorm


def batch_norms(module: nn.Module) -> list[_NORMS]:
    return [layer for layer in module.modules() if isinstance(layer, _NORMS)]


def tapped_blocks(depth: int) -> list[int]:
    """Of a transformer: UniMatch V2's choice for DINOv2-L, and otherwise the last of each quarter."""
    return [4, 11, 17, 23] if depth == 24 else [max(0, depth * quarter // 4 - 1) for quarter in (1, 2, 3, 4)]


class Encoder(nn.Module):
    """Normalised (B, 3, H, W) to a list of maps, finest first. A pooled one gives one map of 1×1."""

    widths: list[int]  # of the maps
    is_flat = False  # whether they are all of one size
    is_traceable = True  # whether one trace of it serves images of any size
    recomputes = False  # keep only each block's input, and run the block again for the gradient
    freezes_norms = False

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """Alike, so that compiling one serves them all."""
        return []

    def initialise(self, pretrained: Path | str | None = None) -> None:
        """Give it its first weights, where they do not come from a checkpoint."""

    def freeze(self, share: float) -> None:
        """Stop training about this share of its layers, from the first on."""
        parameters = list(self.parameters())
        for number, parameter in enumerate(parameters):
            parameter.requires_grad_(number >= int(share * len(parameters)))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in batch_norms(self):
            norm.training = mode and not self.freezes_norms and all(own.requires_grad for own in norm.parameters())
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        raise NotImplementedError
