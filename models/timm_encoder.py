"""Any of timm's encoders: a transformer tapped at four blocks, or a network of stages tapped at the last four."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from timm.models import ResNet
from timm.models._features import FeatureGetterNet
from torch import Tensor, nn
from torch.nn import functional as F

from .catalog import Architecture
from .encoder import Encoder, tapped_blocks


def describe(name: str, arguments: dict[str, Any], preprocessing: dict[str, Any]) -> Architecture:
    """Raises ValueError for a name that timm lacks."""
    try:
        known: Any = timm.get_pretrained_cfg(name, allow_unregistered=False) if timm.is_model(name) else None
    except RuntimeError:
        known = None
    if known is None:
        raise ValueError("timm has no such model")
    own = Architecture("staged", f"{known.architecture}.{known.tag}" if known.tag else name, arguments)
    with torch.device("meta"):
        model = _create(own)
    infos = model.feature_info.info if hasattr(model.feature_info, "info") else model.feature_info
    strides = sorted({info["reduction"] for info in infos})
    if 1 < len(strides) < 4:
        raise ValueError(f"it has {len(strides)} scales, and a head needs one or four")
    is_flat, embedding = len(strides) == 1, getattr(model, "patch_embed", None)
    if is_dynamic := "dynamic_img_size" in inspect.signature(type(model)).parameters:
        arguments = arguments | {"dynamic_img_size": True}
    is_fixed = not is_dynamic and getattr(embedding, "strict_img_size", known.fixed_input_size)
    return own._replace(
        family="vit" if is_flat else "staged",
        arguments=arguments,
        is_pretrained=bool(preprocessing or known.has_weights),
        patch=strides[-1] if is_flat or is_fixed else 1,
        is_fixed=bool(is_fixed),
        **{key: tuple(preprocessing.get(key, getattr(known, key))) for key in ("mean", "std")},
    )


def _create(architecture: Architecture, weights: Path | str | None = None, **options: Any) -> Any:
    """Through the model's own function, which has no option that could read a file or reach the hub."""
    name, _, tag = architecture.timm_name.partition(".")
    source = {"state_dict": load_file(weights), "custom_load": False} if weights else None
    return timm.models.model_entrypoint(name)(
        pretrained=bool(weights),
        pretrained_cfg=tag or None,
        pretrained_cfg_overlay=source,
        **architecture.arguments | {"num_classes": 0} | options,
    )


class TimmEncoder(Encoder):
    def __init__(self, architecture: Architecture, crop: int, stride: int, is_pooled: bool) -> None:
        """The last stages are dilated to keep `stride`, where the network allows that."""
        super().__init__()
        self._architecture, self._is_pooled = architecture, is_pooled
        self._options: dict[str, Any] = {"img_size": crop} if architecture.is_fixed else {}
        self.is_flat = architecture.family == "vit"
        with torch.device("meta"):
            plain = _create(architecture, **self._options)
        self.is_traceable = type(plain) is ResNet
        if stride < 32 and not self.is_flat and _can_dilate(architecture, stride):
            self._options["output_stride"] = stride
        self.net = self._build(None)
        self.widths = [plain.head_hidden_size] if is_pooled else self.net.feature_info.channels()

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return getattr(getattr(self.net, "model", self.net), "blocks", []) if self.is_flat else []

    def initialise(self, pretrained: Path | str | None = None) -> None:
        if pretrained:
            self.net.load_state_dict(self._build(pretrained).state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        if (side := self._options.get("img_size")) and images.shape[2:] != (side, side):
            images = F.interpolate(images, (side, side), mode="bilinear", align_corners=True)
        if self.recomputes:
            getattr(self.net, "model", self.net).set_grad_checkpointing(torch.is_grad_enabled())
        if self._is_pooled:
            return [self.net(images)[:, :, None, None]]
        maps = self.net(images)
        if getattr(self.net, "output_fmt", "NCHW") == "NHWC":
            maps = [own.movedim(-1, 1) for own in maps]
        if self.is_flat:  # not every transformer ends in a norm, and some channels grow into the thousands
            return [F.layer_norm(own.movedim(1, -1), own.shape[1:2]).movedim(-1, 1) for own in maps]
        return maps

    def _build(self, weights: Path | str | None) -> Any:
        if not self._is_pooled and not self.is_flat:
            return _create(
                self._architecture, weights, features_only=True, out_indices=(-4, -3, -2, -1), **self._options
            )
        model = _create(self._architecture, weights, **self._options)
        if self._is_pooled:
            return model
        return FeatureGetterNet(model, tuple(tapped_blocks(len(model.feature_info))), norm=hasattr(model, "norm"))


def _can_dilate(architecture: Architecture, stride: int) -> bool:
    try:
        with torch.device("meta"):
            _create(architecture, output_stride=stride)
    except (TypeError, AssertionError):
        return False
    return True
