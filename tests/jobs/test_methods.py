"""Every method with other networks, and on every task: exact resumes, and the same result on two workers."""

import json
import pickle
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import torch
from builders import TINY, weight_distance
from labelmill import jobs
from labelmill.jobs import launching
from labelmill.pipeline.learner import Learner
from safetensors.torch import load_file
from task_sources import SETTINGS

RESNET = {"encoder": "test_resnet.r160_in1k", "crop": 33, "freeze_norm": False, "optimizer": "sgd", "lr": 1e-3}
CASES = {
    "unimatch-v1": ("segmentation", {"method": "unimatch-v1"}),
    "u2pl": ("segmentation", {"method": "u2pl", "queue": 300}),
    "augseg": ("segmentation", {"method": "augseg"}),
    "unimatch-v2 on DeepLab": ("segmentation", RESNET | {"dropout": "classifier"}),
    "unimatch-v1 on a ViT's DeepLab": ("segmentation", {"method": "unimatch-v1", "head": "deeplabv3plus"}),
    "u2pl on DeepLab": ("segmentation", RESNET | {"method": "u2pl", "queue": 300, "stride": 8}),
    "augseg on a ResNet's DPT": ("segmentation", RESNET | {"method": "augseg", "head": "dpt", "freeze_norm": True}),
    "change": ("change", {}),
    "augseg on change": ("change", {"method": "augseg"}),
    "medical": ("medical", {}),
    "u2pl on medical": ("medical", {"method": "u2pl", "queue": 300}),
    "classification": ("classification", {}),
    "detection": ("detection", {"encoder": RESNET["encoder"], "threshold": 0}),
}
WITH_STATISTICS = [name for name in CASES if "DeepLab" in name or "medical" in name]
WORKER = """
import pickle, sys, torch
from labelmill.pipeline.hardware import Worker
from labelmill.pipeline.loop import Training
folder, rank = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
for plan in pickle.load(open(f"{folder}/plans", "rb")):
    Training(plan, Worker(torch.device("cpu"), rank, 2), lambda event: False).run()
"""


@pytest.fixture
def train(sets, task_sets, monkeypatch):
    monkeypatch.setattr(launching, "fetch_pretrained", lambda name: None)

    def trained(case, out, **changes):
        task, own = CASES[case]
        inputs = sets.inputs if task == "segmentation" else task_sets(task)
        settings = SETTINGS.get(task, TINY) | {"burn_in": 1, "batch": 6, "threshold": 0, "probe": False} | own | changes
        return jobs.train(**inputs, out=out, steps=4, workers=1, settings=settings)

    return trained


def checkpoint(run):
    return load_file(run / "checkpoints/000000004.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_is_the_unbroken_one_and_its_weights_repeat_its_score(case, train, tmp_path, monkeypatch):
    whole, step = train(case, tmp_path / "whole"), Learner.step
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", lambda self, number, batch: step(self, number, batch) if number < 3 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(case, tmp_path / "cut", checkpoint_every=3)
    assert train(case, tmp_path / "cut")["resumed_from"] == 3
    torch.testing.assert_close(checkpoint(tmp_path / "cut"), checkpoint(tmp_path / "whole"), rtol=0, atol=0)
    losses = {
        name: x for name, x in pq.read_table(tmp_path / "cut/metrics/train").to_pydict().items() if "loss" in name
    }
    assert len(losses) > 2
    assert all(values[-1] > 0 for values in losses.values()), losses
    scores = jobs.eval(
        tmp_path / "whole",
        json.loads((tmp_path / "whole/run.json").read_text())["val"]["location"],
        settings={"precision": "fp32"},
    )
    shared = [key for key, value in scores.items() if isinstance(value, float) and key in whole and "second" not in key]
    assert shared
    assert [scores[key] for key in shared] == pytest.approx([whole[key] for key in shared], abs=0.01)


def test_two_workers_with_unequal_shares_change_nothing_but_batch_statistics(train, tmp_path, monkeypatch):
    plans = []
    with monkeypatch.context() as patch:
        patch.setattr(launching, "_launch", lambda plan, *_, **__: plans.append(plan))
        for case in CASES:
            train(case, tmp_path / "two" / case)
    (tmp_path / "plans").write_bytes(pickle.dumps(plans))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, str(rank)]) for rank in range(2)]
    assert [worker.wait(400) for worker in workers] == [0, 0]
    for case in CASES:
        two = checkpoint(tmp_path / "two" / case)
        if case in WITH_STATISTICS:
            assert all(tensor.isfinite().all() for tensor in two.values())
        else:
            train(case, tmp_path / "one" / case)
            assert weight_distance(two, checkpoint(tmp_path / "one" / case)) < 2e-6, case
    assert (
        checkpoint(tmp_path / "two/u2pl")["memory.pushed"].tolist()
        == checkpoint(tmp_path / "one/u2pl")["memory.pushed"].tolist()
    )


def test_a_method_of_another_task_is_refused(train, tmp_path):
    with pytest.raises(jobs.UserError, match=r"not for detection\. Choose from: pseco"):
        train("detection", tmp_path, method="u2pl")


@pytest.mark.parametrize("part", ["guided_assignment", "voting", "multi_scale"])
def test_each_part_of_pseco_can_be_switched_off(part, train, tmp_path):
    for name, is_on in (("with", True), ("without", False)):
        train("detection", tmp_path / name, batch=2, **{part: is_on})
    with_it, without = (
        pq.read_table(tmp_path / name / "metrics/train")["loss"].to_pylist() for name in ("with", "without")
    )
    assert with_it[0] == without[0]
    assert with_it[-1] != without[-1]


@pytest.mark.parametrize("encoder", ["test_vit.r160_in1k", "test_convnext.r160_in1k"])
def test_a_classifier_starts_from_a_segmenters_encoder(encoder, train, task_sets, tmp_path):
    train("augseg", tmp_path / "first", encoder=encoder, crop=64, method="supervised")
    settings = {"crop": 64, "lr": 1e-12, "batch": 2, "probe": False}
    jobs.train(
        labeled=task_sets("classification")["labeled"],
        out=tmp_path / "next",
        init=tmp_path / "first",
        steps=1,
        settings=settings,
    )
    theirs, ours = (load_file(tmp_path / name / "last.safetensors") for name in ("first", "next"))
    matrices = [[x for name, x in own.items() if "encoder" in name and x.ndim > 1] for own in (theirs, ours)]
    assert all(any(x.shape == y.shape and torch.allclose(x, y) for y in matrices[1]) for x in matrices[0])


def test_batch_norm_passes_keep_to_the_micro_batch(train, tmp_path, monkeypatch):
    sizes, passes = set(), Learner._passes
    monkeypatch.setattr(
        Learner,
        "_passes",
        lambda *arguments: (own := passes(*arguments), sizes.update(s.stop - s.start for s in own))[0],
    )
    train("unimatch-v2 on DeepLab", tmp_path, micro_batch=1)
    assert sizes == {2}
