"""The network of the tasks that predict a mask: an encoder and one of the heads."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .deeplab import DeepLab
from .dpt import DPT, resize
from .network import Network, dropped
from .unet import UNetHead
from .weights import ModelCard

REPRESENTATION = 256


class Segmenter(Network):
    def __init__(self, card: ModelCard) -> None:
        super().__init__(card, stride=card.stride if card.head == "deeplabv3plus" else 32)
        widths, classes = self.encoder.widths, self.classes
        if card.head == "dpt":
            self.head = DPT(widths[-4:], classes, self.encoder.is_flat)
        else:
            self.head = UNetHead(widths, classes) if card.head == "unet" else DeepLab(widths, classes, card.stride)
        self.probe = nn.Conv2d(widths[-1], classes, 1).requires_grad_(False) if card.probe else None
        self.represent = Representation(self.head.width) if card.represents else None

    def forward(self, images: Tensor, tap_scale: Tensor | None = None, feature_scale: Tensor | None = None) -> Tensor:
        """(B, C, H, W) from 0 to 255, in whole patches, to logits (B, K, h, w) at the head's own resolution.

        The scales are channel dropout, between encoder and head or before the classifier.
        """
        return self.decode(self.taps(images), tap_scale, feature_scale)[0]

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and each image's embedding (B, D): the mean of its last map."""
        taps = self.taps(images)
        return self.decode(taps)[0], taps[-1].float().mean((2, 3))

    def decode(
        self, taps: list[Tensor], tap_scale: Tensor | None = None, feature_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the features that they were made from."""
        features = self.head(dropped(taps, tap_scale))
        logits = self.head.classify(*dropped([features], feature_scale))
        if self.probe is not None:
            logits = logits + F.interpolate(self.probe(taps[-1]), logits.shape[-2:], mode="bilinear")
        return logits, features

    @torch.no_grad()
    def start_from(self, linear: nn.Linear) -> None:
        """Predict as this classifier of the last map does, with a head that adds nothing yet."""
        assert self.probe is not None
        self.probe.load_state_dict({"weight": linear.weight[:, :, None, None], "bias": linear.bias})
        for parameter in self.head.classify.parameters():
            parameter.zero_()


class Representation(nn.Module):
    """U2PL's second head. Its last layer is affine, so it runs only on the pixels, or their means, that are used."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix, self.project = nn.Conv2d(width, width, 3, padding=1), nn.Linear(width, REPRESENTATION)

    def forward(self, features: Tensor, side: int) -> Tensor:
        """(B, side², width), for `project`."""
        return self.mix(resize(features, (side, side))).relu().flatten(2).mT
