"""The one config type. Each key says which commands read it and whether it defines their result."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from ..models.catalog import HEADS
from ..models.weights import ModelCard
from ..storage.errors import MAX_BAD, UserError, unknown
from ..storage.tasks import KINDS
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

    method: str | None = _key(
        None,
        "See [Methods](methods.md). Auto: the task's; `self-training` on stored labels; `supervised` without a pool",
    )
    adapt: bool = _key(True, "Fit what is auto to a short run. The built-in recipes turn it off")
    encoder: str | None = _key(
        None,
        "`dinov2-small`, `-base`, `-large`, `-giant`, `unet`, `tiny-untrained`, a timm name or a folder. Auto: by task",
    )
    head: str | None = _key(None, "For masks: `dpt`, `deeplabv3plus` or `unet`. Auto: the first for transformers")
    stride: Annotated[Literal[8, 16], BeforeValidator(int)] = _key(
        16, "Of the encoder's last map, under `deeplabv3plus`"
    )
    freeze_encoder: bool = _key(False, "Train the head alone")
    frozen_share: float | None = _key(
        None, "The share of the encoder's first blocks that are not trained. Auto: 0.5 falling to 0", ge=0, lt=1
    )
    freeze_norm: bool | None = _key(None, "Keep the encoder's batch statistics. Auto: in short runs, and for detection")
    crop: int | None = _key(
        None, "Side of a training crop, in whole patches. Auto: the images' median short side, up to 518", gt=0
    )
    batch: int = _key(
        8, "Images per step and stream, over all workers. `supervised` takes twice as many labelled ones", gt=0
    )
    labeled_ratio: float | None = _key(
        None, "Labelled crops for each unlabelled one, in a step with the pool. Auto: 2 in short runs, else 1", gt=0
    )
    group: int = _key(2, "Slots that CutMix and OHEM treat together. A worker holds whole groups", ge=2)
    steps: int | None = _key(
        None, "Length of the run. Auto: `epochs` passes over the pools, and at least `min_steps`", gt=0
    )
    epochs: int | None = _key(
        None, "Passes over the pools (or the labelled set) when `steps` is auto. Auto: 20; 2 for classification", gt=0
    )
    min_steps: int | None = _key(None, "The shortest run when `steps` is auto. Auto: by task, from 200 to 1,000", gt=0)
    probe: bool | None = _key(None, "Start from a linear classifier on the encoder. Auto: in all but long runs")
    burn_in: int | None = _key(None, "First steps on labels alone. Auto: half of a short run, and at most 500", ge=0)
    ramp: int | None = _key(None, "Steps after those, over which the pool's weight rises. Auto: 0 but for PseCo", ge=0)
    unlabeled_weight: float | None = _key(
        None, "A factor on the pool's losses. Auto: 1; for PseCo 0.5 rising to 2", ge=0
    )
    balance: float | None = _key(
        None, "The power of the class prior that is taken out of the predictions. Auto: 0.45 falling to 0", ge=0, le=1
    )
    rescale: float | None = _key(
        None, "Images are enlarged or reduced by up to this factor. Auto: 1.5 rising to 2", ge=1, le=MAX_SCALE
    )
    mirror: bool | None = _key(None, "Mirror training images at random. Auto: except for medical slices in short runs")
    optimizer: Literal["adamw", "sgd"] = _key("adamw", "`adamw`, or `sgd` with a momentum of 0.9")
    lr: float | None = _key(
        None, "The encoder's highest learning rate. Auto: for transformers 1.5e-5 falling to 5e-6, else 1e-4", gt=0
    )
    schedule: Literal["poly", "step", "cosine"] = _key(
        "poly", "`poly` is (1 - t/T)^0.9, `step` a tenth from two thirds on, and `cosine` cos(7πt/16T)"
    )
    warmup: float | None = _key(None, "The share of the run over which the rate rises. Auto: by task", ge=0, le=1)
    head_lr_factor: float | None = _key(
        None, "The head's learning rate as a multiple of `lr`. Auto: for transformers 70 falling to 40", gt=0
    )
    weight_decay: float = _key(0.01, "The optimiser's weight decay", ge=0)
    ema: float | None = _key(
        None, "The teacher's largest decay. Auto: a memory of 1/20 of the run, up to 0.996", ge=0, lt=1
    )
    labels_from: Literal["teacher", "student"] | None = _key(
        None, "Who labels the pool. Auto: as in the method's paper"
    )
    dropout: Literal["encoder", "classifier", "none"] = _key(
        "encoder", "UniMatch's channel dropout: after the `encoder`, before the `classifier`, or `none`"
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
    dice: bool | None = _key(None, "Learn labels by cross-entropy and Dice, and the pool by Dice. Auto: for medical")
    align: bool = _key(True, "Classification: align the pseudo-labels' class shares with the labelled ones")
    contrast_weight: float = _key(0.1, "U2PL: the weight of the contrastive loss", ge=0)
    anchors: int = _key(50, "U2PL: anchors that each image draws", gt=0, le=4096)
    negatives: int = _key(256, "U2PL: negatives for each anchor", gt=0, le=4096)
    anchor_pool: Literal["reliable", "surest"] = _key("reliable", "U2PL: all `reliable` pixels, or the `surest` fifth")
    queue: int | None = _key(None, "U2PL: each class's negatives. Auto: 2,000 rising to 30,000", gt=0, le=200_000)
    guided_assignment: bool = _key(True, "PseCo: the teacher's predictions choose the positive proposals")
    voting: bool = _key(True, "PseCo: a pseudo-box weighs by how well its positives agree")
    multi_scale: bool = _key(True, "PseCo: also learn from the strong view at half its size")
    rois: int | None = _key(
        None, "Detection: proposals learnt in an image, of about twice as many. Auto: 128 rising to 512", ge=4, le=4096
    )
    true_proposals: bool | None = _key(None, "Detection: true boxes join the proposals. Auto: in all but long runs")
    pool_weights: Numbers | None = _key(None, "How often each pool is drawn, as in `3,1`. Auto: in proportion to size")
    seed: int = _key(0, "Decides the head's first weights and every random draw", ge=0, lt=2**63)
    inference: Literal["whole", "window", "resize"] | None = _key(
        None,
        "Predict masks on the `whole` image, by sliding `window`, or `resize` to the crop. Auto: by size and task",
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
        for kind, name, choices in (("method", self.method, METHODS), ("head", self.head, HEADS)):
            if name is not None and name not in choices:
                raise unknown(kind, name, choices)
        if max(self.scales) > MAX_SCALE:
            raise UserError(f"scales={max(self.scales):g} is too large. A scale is a factor of at most {MAX_SCALE}.")
        if self.batch % self.group:
            raise UserError(
                f"batch={self.batch} does not split into groups of {self.group}, inside which CutMix pastes. Use "
                f"batch={self.group * math.ceil(self.batch / self.group)}; micro_batch=1 is what saves memory."
            )
        if self.labeled_ratio and self.batch * self.labeled_ratio % self.group:
            raise UserError(
                f"labeled_ratio={self.labeled_ratio:g} times batch={self.batch} must be whole groups. Change one."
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
        if not KINDS[card.task].has_masks and (self.inference or self.flip or self.scales != [1]):
            raise UserError(f"inference, flip and scales apply to masks, and this model is for {card.task}. Drop them.")
        return {"inference": self.inference or card.inference, "flip": self.flip, "scales": self.scales}

    def for_images(self, count: int) -> Self:
        """Choose what was left to a job that predicts on so many images."""
        return self.model_copy(update={"compile": count >= COMPILE_FROM if self.compile is None else self.compile})
