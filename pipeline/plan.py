"""What passes between whoever starts a run and its workers. Imports no torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..models.weights import ModelCard
from ..storage.dataset import Dataset
from ..storage.location import Location
from .fitting import Fitted
from .model_files import ModelFile


@dataclass
class Plan:
    """All that a worker needs to know."""

    config: Fitted
    card: ModelCard
    run: Location
    labeled: Dataset
    pools: list[Dataset]
    val: Dataset | None
    left_out: list[np.ndarray]  # the rows of the labelled set, and of each pool, that are in the validation set
    teacher: ModelFile | None = None  # a frozen one, in place of the EMA
    init: ModelFile | None = None  # the weights to start from
    pretrained: Location | None = None  # the encoder's first weights, where the workers can read them
    is_held_out: bool = True  # whether `val` can vouch for the accuracy of anything


class Event(NamedTuple):
    """What rank 0 tells whoever started the run, in plain types. The answer says whether to save and stop."""

    kind: str  # probe, start, step, val or warning
    content: Any
