"""Faster R-CNN on a pyramid from P2 to P7, with sigmoid class scores, as PseCo has it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.rpn import RPNHead

from .network import Network
from .roi_align import CELLS, roi_align
from .weights import ModelCard

WIDTH = 256
STRIDES = (8, 16, 32, 64, 128)
CLASS_PRIOR = 0.01
LEAST_SCORE, MOST_BOXES = 0.05, 100
PROPOSAL_CODER, BOX_CODER = BoxCoder((1, 1, 1, 1)), BoxCoder((10, 10, 5, 5))


class Proposing(NamedTuple):
    """The RPN's outputs, for the anchors of all levels in turn."""

    objectness: Tensor  # (B, A) logits
    deltas: Tensor  # (B, A, 4)
    anchors: Tensor  # (A, 4)
    levels: list[int]  # how many anchors each has


class Found(NamedTuple):
    boxes: Tensor  # (N, 4) left, top, right, bottom
    classes: Tensor
    scores: Tensor


class Detector(Network):
    def __init__(self, card: ModelCard) -> None:
        super().__init__(card)
        self.encoder.is_traceable = False  # boxes come in any number
        self.head = _Head(self.encoder.widths[-4:], self.classes)
        self._shapes = AnchorGenerator(tuple((4 * stride,) for stride in STRIDES), ((0.5, 1, 2),) * 5).cell_anchors

    def pyramid(self, images: Tensor, is_halved: bool = False) -> tuple[list[Tensor], Tensor]:
        """P3 to P7, and embeddings. For an image that was halved, P2 to P6, which have those shapes."""
        taps, head = self.taps(images)[-4:], self.head
        sizes = [[math.ceil(side / stride) for side in images.shape[2:]] for stride in (4, 8, 16, 32)]
        last = _fitted(taps[3], sizes[3])
        maps, coarser = [head.extra[0](_padded(last))], None
        maps += [] if is_halved else [head.extra[1](_padded(maps[0]))]
        for level in (3, 2, 1, 0)[: 3 + is_halved]:
            own = _fitted(head.lateral[level](taps[level]), sizes[level])
            coarser = own if coarser is None else own + F.interpolate(coarser, sizes[level])
            maps.insert(0, head.smooth[level](coarser))
        return maps, taps[-1].float().mean((2, 3))

    def propose(self, maps: Sequence[Tensor]) -> Proposing:
        objectness, deltas = self.head.rpn(list(maps))
        anchors = []
        for own, stride, shapes in zip(maps, STRIDES, self._shapes, strict=True):
            rows, columns = ((torch.arange(side, device=own.device) + 0.5) * stride for side in own.shape[2:])
            centres = torch.cartesian_prod(rows, columns).flip(1).repeat(1, 2)
            anchors.append((centres[:, None] + shapes.to(own.device)).flatten(0, 1))
        joined = [torch.cat([own.movedim(1, -1).flatten(1) for own in by], 1).float() for by in (objectness, deltas)]
        return Proposing(joined[0], joined[1].unflatten(1, (-1, 4)), torch.cat(anchors), list(map(len, anchors)))

    def classify(self, maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """For all images' boxes in turn: logits (N, K), and each class's offsets (N, K, 4)."""
        images = torch.cat([torch.full_like(own[:, 0], n, dtype=torch.long) for n, own in enumerate(boxes)])
        features = self.head.shared(roi_align(maps[:4], STRIDES[:4], torch.cat(list(boxes)), images))
        return self.head.classify(features).float(), self.head.offsets(features).float().unflatten(1, (-1, 4))

    def look(self, images: Tensor, most: int) -> tuple[list[tuple[Tensor, Tensor, Tensor]], Tensor]:
        """For each image its proposals (N, 4), with each class's score (N, K) and box (N, K, 4). And embeddings."""
        maps, embeddings = self.pyramid(images)
        boxes = proposals(self.propose(maps), images.shape[2:], most, most)
        outputs = (own.split(list(map(len, boxes))) for own in self.classify(maps, boxes))
        return [
            (own, logits.sigmoid(), ops.clip_boxes_to_image(decoded(offsets, own), (images.shape[2], images.shape[3])))
            for own, logits, offsets in zip(boxes, *outputs, strict=True)
        ], embeddings


def decoded(offsets: Tensor, boxes: Tensor) -> Tensor:
    """(N, K, 4) from (N, K, 4) and (N, 4)."""
    return BOX_CODER.decode_single(offsets.flatten(1), boxes).view(offsets.shape)


@torch.no_grad()
def proposals(outputs: Proposing, size: Sequence[int], each: int, most: int) -> list[Tensor]:
    """For each image the `most` best boxes, from the best `each` of every level."""
    ends = torch.tensor(outputs.levels).cumsum(0).tolist()
    levels = zip(outputs.objectness.split(outputs.levels, 1), ends, strict=True)
    tops = [own.topk(min(each, own.shape[1])).indices + end - own.shape[1] for own, end in levels]
    level = torch.cat([torch.full_like(top[0], number) for number, top in enumerate(tops)])
    found = []
    for scores, deltas, top in zip(outputs.objectness, outputs.deltas, torch.cat(tops, 1), strict=True):
        boxes = PROPOSAL_CODER.decode_single(deltas[top], outputs.anchors[top])
        boxes = ops.clip_boxes_to_image(boxes, (size[0], size[1]))
        whole = ops.remove_small_boxes(boxes, 1)
        found.append(boxes[whole[ops.batched_nms(boxes[whole], scores[top][whole], level[whole], 0.7)[:most]]])
    return found


def detections(scores: Tensor, boxes: Tensor, least: float = LEAST_SCORE) -> Found:
    """From one image's (N, K) and (N, K, 4), best first."""
    rows, classes = ((scores > least) & (boxes[..., 2:] > boxes[..., :2]).all(2)).nonzero().T
    own, sure = boxes[rows, classes], scores[rows, classes]
    kept = ops.batched_nms(own, sure, classes, 0.5)[:MOST_BOXES]
    return Found(own[kept], classes[kept], sure[kept])


def _padded(own: Tensor) -> Tensor:
    """Where a strided convolution itself pads a map one cell wide, its bf16 gradient on a CPU is unset memory."""
    return F.pad(own, (1, 1, 1, 1))


def _fitted(own: Tensor, size: list[int]) -> Tensor:
    """A transformer's maps are all of one size."""
    return own if list(own.shape[2:]) == size else F.interpolate(own, size, mode="bilinear")


class _Head(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(nn.Conv2d(width, WIDTH, 1) for width in widths)
        self.smooth = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in widths)
        self.extra = nn.ModuleList(nn.Conv2d(width, WIDTH, 3, 2) for width in (widths[-1], WIDTH))
        self.rpn = RPNHead(WIDTH, 3)
        self.shared = TwoMLPHead(WIDTH * CELLS**2, 1024)
        self.classify, self.offsets = nn.Linear(1024, classes), nn.Linear(1024, 4 * classes)
        for layer, spread, bias in (self.classify, 0.01, -math.log(1 / CLASS_PRIOR - 1)), (self.offsets, 0.001, 0):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.constant_(layer.bias, bias)
