"""The encoders by name, and the DPT head that goes with each. Imports no torch."""

from typing import Any, NamedTuple

PATCH = 14


class Architecture(NamedTuple):
    timm_name: str
    width: int
    taps: tuple[int, ...]  # the blocks whose outputs feed the head
    features: int  # the head's width
    channels: tuple[int, ...]  # each tap's width after its projection
    changes: dict[str, Any] | None = None  # to timm's definition; such an encoder has no pretrained weights


ENCODERS = {
    "dinov2-small": Architecture("vit_small_patch14_dinov2.lvd142m", 384, (2, 5, 8, 11), 64, (48, 96, 192, 384)),
    "dinov2-base": Architecture("vit_base_patch14_dinov2.lvd142m", 768, (2, 5, 8, 11), 128, (96, 192, 384, 768)),
    "dinov2-large": Architecture(
        "vit_large_patch14_dinov2.lvd142m", 1024, (4, 11, 17, 23), 256, (256, 512, 1024, 1024)
    ),
    "dinov2-giant": Architecture("vit_giant_patch14_dinov2.lvd142m", 1536, (9, 19, 29, 39), 384, (1536,) * 4),
    # For trying a pipeline out in seconds, with no download.
    "tiny-untrained": Architecture(
        "vit_small_patch14_dinov2",
        32,
        (0, 1, 2, 3),
        16,
        (16, 16, 32, 32),
        {"embed_dim": 32, "depth": 4, "num_heads": 2, "init_values": 1.0},
    ),
}


def fetch_pretrained(architecture: Architecture) -> str | None:
    """The path of the encoder's pretrained weights in the hub's cache, which downloads them once."""
    from huggingface_hub import hf_hub_download

    return None if architecture.changes else hf_hub_download(f"timm/{architecture.timm_name}", "model.safetensors")
