"""What passes between whoever starts a run and its workers. Imports no torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..models.weights import ModelCard
from ..storage.dataset import Dataset
from ..storage.location import Location
from .config import Fitted
from .model_files import ModelFile


@dataclass
class Plan:
    """All that a worker needs to know."""

    config: Fitted
    run: Location
    labeled: Dataset
    pools: list[Dataset]
    val: Dataset | None
    teacher: ModelFile | None = None  # a frozen one, in place of the EMA
    pretrained: Location | None = None  # the encoder's first weights, where the workers can read them

    @property
    def card(self) -> ModelCard:
        config, manifest = self.config, self.labeled.manifest
        inference = config.inference or "auto"
        return ModelCard(manifest.task, config.encoder, manifest.classes, config.crop, inference, config.probe)


class Event(NamedTuple):
    """What rank 0 tells whoever started the run, in plain types. The answer says whether to save and stop."""

    kind: str  # probe, start, step, val or warning
    content: Any
