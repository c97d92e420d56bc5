"""What a training job is given, and checking that it all fits together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..models.catalog import ENCODERS, Architecture
from ..models.weights import ModelCard
from ..pipeline.config import Config
from ..pipeline.default_recipe import Data
from ..pipeline.fitting import Fitted, encoder_of, fitted
from ..pipeline.methods import METHODS
from ..pipeline.model_files import ModelFile, has_classes, require_truth
from ..storage.dataset import Dataset, Manifest
from ..storage.errors import UserError, listed
from ..storage.location import Location, Where
from ..storage.runs import Pin
from ..storage.targets import decode_boxes
from ..storage.volumes import place_of, volume_of, volume_stem
from .console import warn

MEASURED_IMAGES = 200  # whose boxes choose a detector's crop


@dataclass
class Inputs:
    labeled: Dataset
    pools: list[Dataset]
    val: Dataset | None
    teacher: ModelFile | None = None
    init: ModelFile | None = None
    pretrained: Location | None = None  # the encoder's first weights, where they have been fetched already
    encoder: Architecture | None = None  # which `fit` finds

    @staticmethod
    def open(labeled: Where, unlabeled: Where | Sequence[Where], val: Where | None) -> "Inputs":
        names = unlabeled if isinstance(unlabeled, Sequence) and not isinstance(unlabeled, str) else [unlabeled]
        return Inputs(Dataset.open(labeled), list(map(Dataset.open, names)), None if val is None else Dataset.open(val))

    @property
    def task(self) -> str:
        return self.labeled.manifest.task

    @property
    def files(self) -> list[Location]:
        """That every node must see."""
        manifests = [data.location / Manifest.FILE for data in (self.labeled, *self.pools, self.val) if data]
        return manifests + [model.location for model in (self.teacher, self.init) if model]

    def pins(self) -> dict[str, Any]:
        """What a job of several runs must find again."""
        sets = {"--labeled": [self.labeled], "--unlabeled": self.pools, "--val": [self.val] if self.val else []}
        pins = {option: [str(Pin.of(dataset)) for dataset in own] for option, own in sets.items()}
        return pins | {"the digest of --init": self.init and self.init.digest}

    def fit(self, asked: Config) -> Fitted:
        """Check that the inputs suit each other and the settings, and choose what was left open."""
        self._check_data()
        labeled, pools, teacher, init = self.labeled, self.pools, self.teacher, self.init
        are_stored = all(pool.manifest.model for pool in pools) and not teacher
        implied: dict[str, Any] = {"method": "supervised" if not pools else "self-training" if are_stored else None}
        if init:
            if asked.encoder not in (None, init.card.encoder):
                raise UserError(f"--init {init.location} has the encoder {init.card.encoder}. Leave `encoder` out.")
            implied |= {"encoder": init.card.encoder, "head": init.card.head, "stride": init.card.stride}
            implied["crop"] = init.card.crop if init.card.architecture.is_fixed else None
            if has_classes(init.card, labeled.manifest.classes) and init.card.task == self.task:
                implied["probe"] = init.card.probe
        asked = asked.model_copy(
            update={key: value for key, value in implied.items() if key not in asked.model_fields_set}
        )
        config = fitted(asked, self._data(), bool(teacher), init and init.card.architecture)
        self.encoder = encoder_of(config, init and init.card.architecture)

        config.views(self.card(config))
        if config.method != "supervised" and not pools:
            raise UserError(f"The method {config.method} needs a pool. Add --unlabeled, or --set method=supervised.")
        if config.pool_weights and len(config.pool_weights) != len(pools):
            raise UserError(
                f"pool_weights has {len(config.pool_weights)} numbers for {len(pools)} pools. Give one for each."
            )
        if teacher and config.method in ("supervised", "self-training"):
            raise UserError("--teacher labels a pool during the run. Give --unlabeled, and a method with a teacher.")
        if teacher:
            self.require_same_labels(f"--teacher {teacher.location}", teacher.card)
        return config

    def card(self, config: Fitted) -> ModelCard:
        """Of the network that a run with these settings trains."""
        assert self.encoder is not None
        kind = self.labeled.manifest.kind
        return ModelCard(
            self.task,
            config.encoder,
            self.labeled.manifest.classes,
            config.crop,
            config.inference or "auto",
            config.probe,
            config.head,
            config.stride,
            channels=1 if kind.has_volumes else 3 * len(kind.inputs),
            represents=METHODS[config.method].represents,
            proposals=config.proposals,
            timm=None if config.encoder in ENCODERS else self.encoder._asdict(),
        )

    def require_same_labels(self, owner: str, theirs: Any) -> None:
        """`theirs` is a model's card or a manifest."""
        if theirs.task != self.task or not has_classes(theirs, self.labeled.manifest.classes):
            raise UserError(
                f"{owner} has the classes {listed(theirs.classes, 25)} for {theirs.task}, and "
                f"{self.labeled.location} has {listed(self.labeled.manifest.classes, 25)} for {self.task}. "
                "They must be the same, in the same order."
            )

    def _check_data(self) -> None:
        labeled, val = self.labeled, self.val
        if not labeled.is_labeled:
            raise UserError(
                f"--labeled {labeled.location} has no labels. Pack it again with them, and with its --task."
            )
        if labeled.manifest.model:
            warn(f"--labeled {labeled.location} holds a model's labels, which will be learnt as the truth.")
        for pool in self.pools:
            pool.require_inputs(self.task)
        if val is not None:
            require_truth(val, self.task, labeled.manifest.classes, str(labeled.location))
            if val.manifest.model:
                raise UserError(f"--val {val.location} holds a model's labels. Give a data set with true ones.")

    def held_out(self, dataset: Dataset) -> np.ndarray:
        """The rows that are in the validation set too. A run does not train on them, unless they are all."""
        if self.val is None:
            return np.empty(0, int)
        rows, overlap = dataset.rows_also_in(self.val), f"of {dataset.location} are also in --val {self.val.location}"
        if dataset.manifest.kind.has_volumes:
            _require_other_volumes(self.val, dataset, rows)
        if len(rows) == len(dataset):  # which is no accident
            warn(f"All {len(rows)} images {overlap}, so the scores are on training images, and not held-out ones.")
        elif len(rows):
            warn(f"{len(rows)} images {overlap}, such as {dataset.name_of(int(rows[0]))}. They are not trained on.")
        return rows

    def _data(self) -> Data:
        labeled = self.labeled
        sides = np.minimum(labeled.column("width"), labeled.column("height"))
        data = Data(sum(map(len, self.pools)) or len(labeled), int(np.median(sides)), len(labeled), self.task)
        if not labeled.manifest.kind.has_boxes:
            return data
        shares: dict[int, list[float]] = {}
        for sample in labeled.samples(range(0, len(labeled), -(-len(labeled) // MEASURED_IMAGES)), ["boxes"]):
            for own in decode_boxes(sample.parts["boxes"]):
                side = ((own.box[2] - own.box[0]) * (own.box[3] - own.box[1])) ** 0.5
                shares.setdefault(own.class_id, []).append(side / min(sample.row.width, sample.row.height))
        return data._replace(box_share=min((float(np.median(own)) for own in shares.values()), default=0))


def _require_other_volumes(val: Dataset, trained_on: Dataset, shared: np.ndarray) -> None:
    """ACDC's slices come in files of their own, and show their volume only by its name."""
    cases: list[dict[str, int]] = [{}, {}]  # a row of each
    for own, dataset, gone in zip(cases, (val, trained_on), (set(), set(shared.tolist())), strict=True):
        for row, name in enumerate(dataset.column("name")):
            if row not in gone or len(gone) == len(dataset):
                own[volume_stem(volume_of(name)).rpartition("/")[2]] = row

    def is_from_slices(dataset: Dataset, row: int) -> bool:
        return place_of(next(dataset.samples([row], ["volume"])).parts).of is None

    both = sorted(cases[0].keys() & cases[1].keys())
    split = [name for name in both if is_from_slices(val, cases[0][name]) or is_from_slices(trained_on, cases[1][name])]
    if split := sorted(cases[1]) if len(shared) == len(trained_on) else split:
        raise UserError(
            f"--val {val.location} and {trained_on.location} both hold slices of {listed(split)}, so the scores would "
            "be too high. Pack each volume into only one of them."
        )
