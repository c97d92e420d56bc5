"""`peer.py DIR WORK VARIANT JOB`: the official UniMatch V2 checkout in DIR, run by its own code, for `versus_peer.py`.

`shipped` is that code as it comes. `tuned` adds fused attention and bf16 autocast. Without a GPU, its calls to CUDA
and to the process group are made to do nothing.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

HAS_GPU = torch.cuda.is_available()


def patch(variant: str) -> None:
    from model.backbone.dinov2_layers import attention
    from model.semseg.dpt import DPT

    if not HAS_GPU:
        torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    if variant == "tuned":

        def fused(self: Any, x: torch.Tensor) -> torch.Tensor:
            heads = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
            return self.proj(torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

        attention.Attention.forward = fused
        in_bf16 = torch.autocast("cuda" if HAS_GPU else "cpu", torch.bfloat16)(DPT.forward)
        DPT.forward = lambda *arguments, **options: in_bf16(*arguments, **options).float()


def train(peer: Path, job: dict[str, Any]) -> dict[str, float]:
    """Its own script on one worker, stopped after the timed steps."""
    import util.dist_helper

    class Alone(torch.nn.Sequential):
        def __init__(self, module: torch.nn.Module, **_: Any) -> None:
            super().__init__()
            self.module = module

        def forward(self, *arguments: Any, **options: Any) -> Any:
            return self.module(*arguments, **options)

    ends = []

    def after_step(*_: Any) -> None:
        ends.append(now())
        if len(ends) > job["steps"]:
            raise StopIteration

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    util.dist_helper.setup_distributed = lambda **_: (0, 1)
    torch.nn.parallel.DistributedDataParallel = Alone
    torch.load = lambda *_, **__: (w := load_file(job["pretrained"])) | {"mask_token": w["cls_token"][0] * 0}
    register_optimizer_step_post_hook(after_step)
    os.environ["LOCAL_RANK"] = "0"
    config = yaml.safe_load((peer / "configs/coco.yaml").read_text())
    config |= {"data_root": ".", "nclass": job["classes"], "crop_size": job["crop"], "batch_size": job["batch"]}
    Path("peer.yaml").write_text(yaml.safe_dump(config | {"backbone": job["encoder"].replace("-", "_")}))
    sys.argv = [
        "",
        "--config=peer.yaml",
        "--labeled-id-path=list.txt",
        "--unlabeled-id-path=list.txt",
        "--save-path=peer",
    ]
    try:
        runpy.run_path(str(peer / "unimatch_v2.py"), run_name="__main__")
    except StopIteration:
        return {"seconds": (ends[-1] - ends[0]) / job["steps"]}
    raise RuntimeError("the peer ended before its timed steps")


def label(peer: Path, job: dict[str, Any]) -> dict[str, float]:
    """It has no labelling command. This is its validation set and network, with a mask and a confidence map saved."""
    from dataset.semi import SemiDataset
    from labelmill.models.dpt import SIZES
    from model.semseg.dpt import DPT

    features, channels = SIZES[{"small": 512, "base": 768}[size := job["encoder"].partition("-")[2]]]
    network = DPT(size, job["classes"], features, list(channels)).cuda().eval()
    images, ends = SemiDataset("coco", ".", "val"), []
    for number in [0, *range(job["images"])]:  # the first is a warm-up
        image = images[number][0][None].cuda()
        with torch.no_grad():
            fitted = [14 * int(side / 14 + 0.5) for side in image.shape[2:]]
            logits = network(torch.nn.functional.interpolate(image, fitted, mode="bilinear", align_corners=True))
            logits = torch.nn.functional.interpolate(logits, image.shape[2:], mode="bilinear", align_corners=True)
            confidence, mask = logits[0].softmax(0).max(0)
        for name, plane in {"mask": mask, "confidence": 100 * confidence}.items():
            Image.fromarray(plane.byte().cpu().numpy()).save(f"{name}.png")
        ends.append(now())
    return {"seconds": (ends[-1] - ends[0]) / job["images"]}


def load(peer: Path, job: dict[str, Any]) -> dict[str, float]:
    from dataset.semi import SemiDataset

    torch.set_num_threads(1)
    images, began = SemiDataset("coco", ".", "train_u", job["crop"], "list.txt"), time.process_time()
    samples = (images[number % len(images)] for number in range(job["images"]))
    size = sum(tensor.nbytes for sample in samples for tensor in sample)
    return {"seconds": (time.process_time() - began) / job["images"], "bytes": size / job["images"]}


def now() -> float:
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.monotonic()


if __name__ == "__main__":
    checkout, work, variant, settings = sys.argv[1:]
    sys.path.insert(0, checkout)
    patch(variant)
    result = {"train": train, "label": label, "load": load}[work](Path(checkout), json.loads(settings))
    if HAS_GPU:
        result["GPU MB"] = torch.cuda.max_memory_allocated() / 2**20
    print(json.dumps(result), flush=True)
