"""Folders of medical volumes: the Decathlon's and nnU-Net's layout, any other with masks, or HDF5 with its labels."""

import re

from ..errors import UserError
from ..volumes import ENDINGS, HDF5
from .folders import SiblingFolders, plain_folders
from .source import Annotation, Layout, MaskFile, Request
from .tree import Tree


class VolumeFolders(SiblingFolders):
    format = "volumes"
    IMAGES = ("imagesTr", "imagesVal", "imagesTs", *SiblingFolders.IMAGES)
    MASKS = ("labelsTr", "labelsVal", "labelsTs", *SiblingFolders.MASKS)
    _SPLITS = {"tr": "train", "val": "val", "ts": "test"}

    @classmethod
    def detect(cls, tree: Tree, request: Request) -> Layout | None:
        if not tree.images:
            raise UserError(f"{tree.location} holds no volumes ({', '.join(ENDINGS)}). Check the path.")
        if request.masks is None and all(name.lower().endswith(HDF5) for name in tree.images):
            return _WithLabels(tree)
        return super().detect(tree, request) or plain_folders(tree, request)

    def __init__(self, tree: Tree) -> None:
        self._has_channels = all("_0000.nii" in name for name in tree.below(self.IMAGES))  # as nnU-Net names them
        super().__init__(tree)

    def place(self, found: re.Match[str]) -> str:
        name = found[2].replace("_0000.nii", ".nii") if self._has_channels else found[2]
        return f"{found[1]}{self._split_named(found)}/{name}".lstrip("/")

    def split_of(self, image: str) -> str:
        return self._split_named(self._found[image]) or super().split_of(image)

    def _split_named(self, found: re.Match[str]) -> str:
        folder = found[0][len(found[1]) :].partition("/")[0]
        return self._SPLITS.get(folder[len("images") :].lower(), "")


class _WithLabels(Layout):
    """HDF5 files, each with the arrays `image` and `label`."""

    format = "hdf5"

    def __init__(self, tree: Tree) -> None:
        self.images = tree.images

    def annotation(self, image: str) -> Annotation | None:
        return MaskFile(self.images[image])
