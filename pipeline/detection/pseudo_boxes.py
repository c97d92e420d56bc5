"""What the teacher finds on the weak view."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...models.detector import detections
from ..methods.method import Step
from ..views import channels_first
from .losses import Truth, record_boxes


class Opinion(NamedTuple):
    truth: Truth  # the pseudo-boxes
    proposals: Tensor  # (N, 4)
    scores: Tensor  # (N, K)
    refined: Tensor  # (N, 4) each proposal's box for its own top class


@torch.no_grad()
def teacher_opinions(step: Step) -> list[Opinion]:
    config, opinions, found = step.config, [], []
    for images in channels_first(step.batch.unlabeled["image"]).split(step.micro_batch):
        for proposals, scores, boxes in step.teacher.look(images, config.proposals)[0]:
            found.append(own := detections(scores, boxes))
            is_sure = own.scores >= config.threshold
            refined = boxes[torch.arange(len(boxes), device=boxes.device), scores.argmax(1)]
            opinions.append(Opinion(Truth(own.boxes[is_sure], own.classes[is_sure]), proposals, scores, refined))
    record_boxes(step, *(pad_sequence([own[field] for own in found], batch_first=True) for field in (1, 2)))
    return opinions
