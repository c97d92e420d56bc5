"""What each task's samples are at rest, and the words for them. `pipeline/tasks.py` has what computes with them."""

from collections.abc import Sequence
from typing import NamedTuple


class Kind(NamedTuple):
    inputs: tuple[str, ...]  # the parts that a network sees
    target: str  # the part that it predicts
    unit: str  # what one prediction is about
    score: tuple[str, str]  # the key and the title of the main one; higher is better
    class_score: tuple[str, str]
    formats: tuple[str, ...]  # of `export`, with the default first
    threshold: float = 0.95  # the usual confidence for a label to be kept
    first_is_background: bool = False  # whatever its name

    @property
    def units(self) -> str:
        return "boxes" if self.unit == "box" else f"{self.unit}s"

    @property
    def has_masks(self) -> bool:
        return self.target == "mask"

    @property
    def has_boxes(self) -> bool:
        return self.target == "boxes"

    @property
    def has_volumes(self) -> bool:
        return "volume" in self.inputs

    def has_background(self, classes: Sequence[str]) -> bool:
        """Whether class 0 is all that is of no interest."""
        return self.first_is_background or (self.has_masks and classes[0].strip("_").lower() == "background")

    def member(self, key: str, part: str) -> str:
        """The name in a tar of a target, or of its confidence."""
        return f"{key}.{part}" + (".png" if self.has_masks else "" if part == "cls" else ".json")


_IOU, _MASKS = ("iou", "IoU"), ("png", "overlay", "coco")
KINDS = {
    "segmentation": Kind(("image",), "mask", "pixel", ("miou", "mIoU"), _IOU, (*_MASKS, "cityscapes")),
    "change": Kind(("image", "after"), "mask", "pixel", ("changed_iou", "changed IoU"), _IOU, _MASKS, 0.95, True),
    "medical": Kind(
        ("image", "volume"), "mask", "voxel", ("dice", "Dice"), ("dice", "Dice"), ("nifti", *_MASKS), 0.95, True
    ),
    "classification": Kind(("image",), "cls", "image", ("top1", "top-1"), ("top1", "top-1"), ("csv", "overlay")),
    "detection": Kind(("image",), "boxes", "box", ("ap", "AP"), ("ap", "AP"), ("coco", "overlay"), 0.5),
}
