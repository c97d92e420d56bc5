"""The network of classification: a linear layer on the encoder's pooled feature."""

import torch
from torch import Tensor, nn

from .network import Network, dropped
from .weights import ModelCard


class Classifier(Network):
    def __init__(self, card: ModelCard) -> None:
        super().__init__(card, is_pooled=True)
        self.head = _Head(self.encoder.widths[0], self.classes)

    def forward(self, images: Tensor, tap_scale: Tensor | None = None, feature_scale: Tensor | None = None) -> Tensor:
        """(B, 3, S, S) from 0 to 255, to logits (B, K). Both places of dropout are the pooled feature."""
        return self.head.classify(dropped(dropped(self.taps(images), tap_scale), feature_scale)[0].flatten(1))

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits as a map of 1×1, and embeddings (B, D)."""
        features = self.taps(images)[0].flatten(1)
        return self.head.classify(features)[:, :, None, None], features.float()

    @torch.no_grad()
    def start_from(self, linear: nn.Linear) -> None:
        self.head.classify.load_state_dict(linear.state_dict())


class _Head(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.width, self.classify = width, nn.Linear(width, classes)
