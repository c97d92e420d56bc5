"""First-in-first-out queues of features, one for each class. They live in a step's memory, and never wait."""

import torch
from torch import Tensor

from ..models.segmenter import REPRESENTATION

MOST_PUSHED = 1024  # into one queue in one step


class ClassQueues:
    def __init__(self, memory: dict[str, Tensor], classes: int, length: int, device: torch.device) -> None:
        if "queues" not in memory:  # each has a spare last place, for what is not pushed
            memory["queues"] = torch.zeros(classes, length + 1, REPRESENTATION, dtype=torch.float16, device=device)
            memory["pushed"] = torch.zeros(classes, dtype=torch.long, device=device)
        self._queues, self._pushed, self._length = memory["queues"], memory["pushed"], length

    @property
    def lengths(self) -> Tensor:
        return self._pushed.clamp(max=self._length)

    def push(self, features: Tensor, flags: Tensor) -> None:
        """(N, D) into the queues that (N, K) names. Where there are too many, an even spread of them."""
        count, turns = flags.sum(0), torch.arange(min(len(flags), self._length, MOST_PUSHED), device=flags.device)
        taken = count.clamp(max=len(turns))[:, None]
        picks = (turns * count[:, None] // taken.clamp(min=1)).clamp(max=len(flags) - 1)
        rows = flags.T.byte().argsort(dim=1, descending=True, stable=True).gather(1, picks)
        places = torch.where(turns < taken, (self._pushed[:, None] + turns) % self._length, self._length)
        self._queues[torch.arange(len(count), device=flags.device)[:, None], places] = features.half()[rows]
        self._queues[:, -1].zero_()
        self._pushed += taken[:, 0]

    def draw(self, classes: Tensor, chances: Tensor) -> Tensor:
        """(..., n, D) from the queues of (...) classes, by (..., n) uniform numbers."""
        places = classes[..., None] * (self._length + 1) + (chances * self.lengths[classes][..., None]).long()
        return self._queues.flatten(0, 1).index_select(0, places.flatten()).view(*places.shape, -1)
