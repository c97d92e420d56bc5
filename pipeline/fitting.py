"""A run's settings once they have been fitted to its data: what was left open is chosen, and all is checked."""
# pyright: reportIncompatibleVariableOverride=false, reportGeneralTypeIssues=false

from typing import Any, Literal

from ..models.catalog import ENCODERS, Architecture, find_architecture, is_folder
from ..storage.errors import UserError, unknown
from .config import Config
from .default_recipe import LEAST_DETECTOR_CROP, TASK_DEFAULTS, Data, choose
from .methods import METHODS


class Fitted(Config):
    """A Config in which all that depends on the data has been chosen."""

    method: str
    encoder: str
    head: str
    steps: int
    ramp: int
    unlabeled_weight: float
    warmup: float
    mirror: bool
    freeze_norm: bool
    labels_from: Literal["teacher", "student"]
    dice: bool
    queue: int
    rois: int
    crop: int
    probe: bool
    burn_in: int
    balance: float
    rescale: float
    teacher_scale: float
    threshold: float
    frozen_share: float
    labeled_ratio: float
    lr: float
    head_lr_factor: float
    steer: bool
    ema: float
    validate_every: int

    @classmethod
    def traits(cls, name: str) -> Any:
        return Config.traits(name)

    @property
    def snapshot_steps(self) -> list[int]:
        return [max(1, self.steps * number // self.snapshots) for number in range(1, self.snapshots + 1)]

    @property
    def proposals(self) -> int:
        return self.rois * 1000 // 512

    @property
    def least_slots(self) -> int:
        """In any stream of any step."""
        return int(self.batch * min(1, self.labeled_ratio))

    def uses_pool(self, step: int) -> bool:
        return self.method != "supervised" and step >= self.burn_in


def fitted(given: Config, data: Data, has_teacher: bool = False, encoder: Architecture | None = None) -> Fitted:
    """Choose what was left to the job from the data and the run's length."""
    asked = TASK_DEFAULTS[data.task]._asdict() | given.model_dump(exclude_none=True)
    encoder = encoder_of(given.model_copy(update=asked), encoder)
    config = Fitted.model_validate(choose(asked, data, encoder, has_teacher) | asked)
    if data.task not in METHODS[config.method].tasks:
        own = ", ".join(name for name, traits in METHODS.items() if data.task in traits.tasks)
        raise UserError(f"The method {config.method} is not for {data.task}. Choose from: {own}.")
    if config.burn_in >= config.steps and config.method != "supervised":
        raise UserError(f"burn_in={config.burn_in} leaves none of the {config.steps} steps for the pool. Lower it.")
    if config.method == "augseg" and config.labeled_ratio % 1:
        raise UserError("augseg pastes from a labelled crop for each unlabelled one. Give a whole labeled_ratio.")
    if data.task == "detection" and config.crop < LEAST_DETECTOR_CROP:
        raise UserError(f"A detector also sees its crop halved, so it needs crop={LEAST_DETECTOR_CROP} or more.")
    if data.task == "detection" and (rest := config.crop % (2 * encoder.patch)):
        raise UserError(f"A detector also sees its crop halved, in whole patches. Use crop={config.crop - rest}.")
    return config


def encoder_of(config: Config, known: Architecture | None = None) -> Architecture:
    """It must have been named. Refuses a crop that does not suit it."""
    name = config.encoder or ""
    try:
        own = known or find_architecture(name)
    except ValueError as error:
        if is_folder(name) or "no such" not in str(error):
            raise UserError(f"Cannot use the encoder {name}: {error}. Name another.") from error
        from timm import list_models, list_pretrained

        raise unknown("encoder", name, [*ENCODERS, *list_models(), *list_pretrained()]) from None
    if config.crop and (config.crop % own.patch or config.crop < max(28, 2 * own.patch)):
        near = own.patch * max(2, -(-28 // own.patch), round(config.crop / own.patch))
        raise UserError(f"crop={config.crop} is too small, or not in whole patches of {own.patch}. Use crop={near}.")
    return own
