"""The one config type. Each key says which commands read it and whether it defines their result."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from ..models.catalog import ENCODERS, PATCH
from ..models.weights import ModelCard
from ..storage.errors import MAX_BAD, UserError, unknown
from .default_recipe import Data, choose
from .methods import METHODS

Command = Literal["train", "eval", "label"]
MAX_SCALE = 4
COMPILE_FROM = 1000  # steps or images: a shorter job does not repay compiling


def _key(default: Any, description: str, commands: str = "train", execution: bool = False, **limits: Any) -> Any:
    """A key of `execution` changes how the work is done and not its result, so a rerun may change it."""
    extra: Any = {"commands": commands.split(), "execution": execution}
    return Field(default, description=description, json_schema_extra=extra, **limits)


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int | float) else value


Numbers = Annotated[list[PositiveFloat], BeforeValidator(_as_list)]
_ALL = "train eval label"


class Config(BaseModel):
    """None lets the job choose. For any key, users write `auto` for its default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    method: str = _key(
        "unimatch-v2",
        "`unimatch-v2`, `fixmatch`, `self-training` (the default on stored labels) or `supervised` (without a pool)",
    )
    encoder: str = _key("dinov2-small", "`dinov2-small`, `-base`, `-large` or `-giant`; `tiny-untrained` for trials")
    freeze_encoder: bool = _key(False, "Train the head alone")
    frozen_share: float | None = _key(
        None, "The share of the encoder's first blocks that are not trained. Auto: 0.5 falling to 0", ge=0, lt=1
    )
    crop: int | None = _key(
        None, "Side of a training crop, a multiple of 14. Auto: the images' median short side, up to 518", gt=0
    )
    batch: int = _key(
        8, "Images per step and stream, over all workers. `supervised` takes twice as many labelled ones", gt=0
    )
    labeled_ratio: int | None = _key(
        None, "Labelled crops for each unlabelled one, in a step with the pool. Auto: 2 in short runs, else 1", gt=0
    )
    group: int = _key(2, "Slots that CutMix and OHEM treat together. A worker holds whole groups", ge=2)
    steps: int | None = _key(
        None, "Length of the run. Auto: `epochs` passes over the pools, and at least `min_steps`", gt=0
    )
    epochs: int = _key(20, "Passes over the pools (or the labelled set, without one) when `steps` is auto", gt=0)
    min_steps: int = _key(1000, "The shortest run when `steps` is auto", gt=0)
    probe: bool | None = _key(None, "Start from a linear classifier on the encoder. Auto: in all but long runs")
    burn_in: int | None = _key(None, "First steps on labels alone. Auto: half of a short run, and at most 500", ge=0)
    balance: float | None = _key(
        None, "The power of the class prior that is taken out of the predictions. Auto: 0.45 falling to 0", ge=0, le=1
    )
    rescale: float | None = _key(
        None, "Images are enlarged or reduced by up to this factor. Auto: 1.5 rising to 2", ge=1, le=MAX_SCALE
    )
    lr: float | None = _key(
        None, "The encoder's first learning rate, which falls as (1 - t/T)^0.9. Auto: 1.5e-5 falling to 5e-6", gt=0
    )
    head_lr_factor: float | None = _key(
        None, "The head's learning rate as a multiple of `lr`. Auto: 70 falling to 40", gt=0
    )
    weight_decay: float = _key(0.01, "AdamW's weight decay", ge=0)
    ema: float | None = _key(
        None, "The teacher's largest decay. Auto: a memory of 1/20 of the run, up to 0.996", ge=0, lt=1
    )
    teacher_scale: float | None = _key(
        None, "The teacher sees its crop enlarged by this factor. Auto: 1.5 falling to 1", ge=0.25, le=MAX_SCALE
    )
    threshold: float | None = _key(
        None, "The confidence at which a pseudo-label is trained on. Auto: 0.6 rising to 0.95; 0 if stored", ge=0, le=1
    )
    steer: bool | None = _key(
        None, "Pull back a class whose share of a teacher's labels halves or doubles. Auto: in all but long runs"
    )
    snapshots: int = _key(0, "Also keep the weights at so many evenly spaced steps", ge=0, le=100)
    ohem: bool = _key(False, "Train on the hard labelled pixels only")
    ohem_threshold: float = _key(0.7, "A pixel is hard when its true class has at most this probability", gt=0, le=1)
    ohem_min_kept: int = _key(200_000, "The fewest pixels that OHEM keeps in a group", gt=0)
    pool_weights: Numbers | None = _key(None, "How often each pool is drawn, as in `3,1`. Auto: in proportion to size")
    seed: int = _key(0, "Decides the head's first weights and every random draw", ge=0, lt=2**63)
    inference: Literal["whole", "window"] | None = _key(
        None,
        "Predict on the `whole` image or by sliding `window`. Auto: whole up to half a megapixel or four crops' area",
        _ALL,
    )
    flip: bool = _key(False, "Average with the prediction for the mirrored image", "eval label")
    scales: Numbers = _key(
        [1.0], "Average the predictions at these scales, as in `0.75,1,1.5`", "eval label", min_length=1
    )
    confidence_scale: float = _key(
        1.0, "Side of the stored confidence map, relative to the image. 0 stores none", "label", ge=0, le=1
    )

    device: Literal["cpu", "gpu"] | None = _key(
        None, "`cpu` or `gpu`. Auto: a GPU where there is one, or where the cluster can add one", _ALL, True
    )
    wait_minutes: float | None = _key(
        None, "How long to wait for a cluster's resources. Auto: 1, or 30 if it autoscales", _ALL, True, ge=0
    )
    precision: Literal["fp32", "bf16", "fp16"] | None = _key(
        None,
        "Auto: `bf16` where the hardware has it; else scaled `fp16` on a GPU, `fp32` on a CPU",
        _ALL,
        True,
    )
    compile: bool | None = _key(
        None,
        "Use compiled kernels. Auto: to train, on GPUs from 1,000 steps; to predict, from 1,000 images",
        _ALL,
        True,
    )
    recompute: bool = _key(
        False, "Activation checkpointing: less memory, for one more pass of the encoder", "train", True
    )
    micro_batch: int | None = _key(
        None,
        "The most images in one pass; halved when memory runs out. Auto: 8 on a GPU; on a CPU, by their size",
        _ALL,
        True,
        gt=0,
    )
    checkpoint_every: int | None = _key(
        None, "Steps between checkpoints. Auto: by time and at validations only", "train", True, gt=0
    )
    checkpoint_minutes: float = _key(10.0, "Minutes between checkpoints", "train", True, gt=0)
    keep_checkpoints: int = _key(2, "How many of the latest checkpoints are kept", "train", True, gt=0)
    validate_every: int | None = _key(
        None, "Steps between validations. Auto: a tenth of the run, and at least 200", "train", True, gt=0
    )
    log_every: int | None = _key(
        None, "Steps between reads of the metrics from the device. Auto: 10 on a GPU, else 1", "train", True, gt=0
    )
    max_bad: float = _key(MAX_BAD, "The share of corrupt images past which the job fails", _ALL, True, ge=0, le=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method not in METHODS:
            raise unknown("method", self.method, METHODS)
        if self.encoder not in ENCODERS:
            raise unknown("encoder", self.encoder, ENCODERS)
        if self.crop and (self.crop % PATCH or self.crop < 2 * PATCH):
            near = PATCH * max(2, round(self.crop / PATCH))
            raise UserError(f"crop={self.crop} does not hold whole patches of {PATCH} pixels. Use crop={near}.")
        if max(self.scales) > MAX_SCALE:
            raise UserError(f"scales={max(self.scales):g} is too large. A scale is a factor of at most {MAX_SCALE}.")
        if self.batch % self.group:
            raise UserError(
                f"batch={self.batch} does not split into groups of {self.group}, inside which CutMix pastes. Use "
                f"batch={self.group * math.ceil(self.batch / self.group)}; micro_batch=1 is what saves memory."
            )
        return self

    @classmethod
    def parse(cls, settings: Mapping[str, Any], command: Command) -> Self:
        for name in settings:
            if name not in cls.keys(command):
                if name in cls.model_fields:
                    raise UserError(
                        f"'{name}' is not a setting of `{command}`. It has: {', '.join(cls.keys(command))}."
                    )
                raise unknown("setting", str(name), cls.keys(command))
        try:
            return cls.model_validate({name: value for name, value in settings.items() if value != "auto"})
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            raise UserError(f"Bad value {settings[name]!r} for the setting '{name}': {first['msg']}.") from error

    @classmethod
    def keys(cls, command: Command) -> list[str]:
        return [name for name in cls.model_fields if command in cls.traits(name)["commands"]]

    @classmethod
    def traits(cls, name: str) -> Any:
        return cls.model_fields[name].json_schema_extra

    def used_by(self, command: Command) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(self.keys(command)))

    def defining(self, command: Command) -> dict[str, Any]:
        """The settings that must match for the command to continue an output."""
        return {name: value for name, value in self.used_by(command).items() if not self.traits(name)["execution"]}

    def views(self, card: ModelCard) -> dict[str, Any]:
        """What shapes a model's confidence."""
        return {"inference": self.inference or card.inference, "flip": self.flip, "scales": self.scales}

    def for_images(self, count: int) -> Self:
        """Choose what was left to a job that predicts on so many images."""
        return self.model_copy(update={"compile": count >= COMPILE_FROM if self.compile is None else self.compile})

    def fitted(self, data: Data, has_teacher: bool = False) -> "Fitted":
        """Choose what was left to the job from the data and the run's length."""
        asked = self.model_dump(exclude_none=True)
        config = Fitted.model_validate(choose(asked, data, has_teacher) | asked)
        if config.burn_in >= config.steps and config.method != "supervised":
            raise UserError(f"burn_in={config.burn_in} leaves none of the {config.steps} steps for the pool. Lower it.")
        return config


class Fitted(Config):
    """A Config in which all that depends on the data has been chosen."""

    steps: int  # type: ignore
    crop: int  # type: ignore
    probe: bool  # type: ignore
    burn_in: int  # type: ignore
    balance: float  # type: ignore
    rescale: float  # type: ignore
    teacher_scale: float  # type: ignore
    threshold: float  # type: ignore
    frozen_share: float  # type: ignore
    labeled_ratio: int  # type: ignore
    lr: float  # type: ignore
    head_lr_factor: float  # type: ignore
    steer: bool  # type: ignore
    ema: float  # type: ignore
    validate_every: int  # type: ignore

    @classmethod
    def traits(cls, name: str) -> Any:
        return Config.traits(name)

    @property
    def snapshot_steps(self) -> list[int]:
        return [max(1, self.steps * number // self.snapshots) for number in range(1, self.snapshots + 1)]

    def uses_pool(self, step: int) -> bool:
        return self.method != "supervised" and step >= self.burn_in
