"""The same commands on change detection, medical slices, classification and detection."""

import csv
import json
import shutil

import nibabel
import numpy as np
import onnxruntime
import pytest
import task_sources
from builders import put, run_cli, stored, stored_planes
from labelmill import jobs
from labelmill.storage.pictures import pixels_of
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from task_sources import AFFINE, SETTINGS

GOALS = {
    "change": ("changed_iou", 60),
    "medical": ("dice", 70),
    "classification": ("top1", 90),
    "detection": ("ap50", 30),
}
STEPS = {"change": 40, "medical": 40, "classification": 10, "detection": 60}
FP32 = {"precision": "fp32"}


@pytest.fixture(scope="module")
def done(task_sets, pretrained, tmp_path_factory):
    """For a task's name, a folder with a `run`, its `labels` of the pool, and its `val-labels`. Read-only."""
    folders = {}

    def folder(task):
        if task not in folders:
            folders[task] = root = tmp_path_factory.mktemp(task)
            settings = SETTINGS[task] | {"burn_in": STEPS[task] - 4}
            jobs.train(**task_sets(task), out=root / "run", steps=STEPS[task], settings=settings)
            for name, pool in (("labels", "unlabeled"), ("val-labels", "val")):
                jobs.label(root / "run", task_sets(task)[pool], root / name, settings=FP32)
        return folders[task]

    return folder


@pytest.mark.parametrize("task", GOALS)
def test_it_learns_and_every_command_serves_it(task, done, task_sets, tmp_path):
    root, (key, least), inputs = done(task), GOALS[task], task_sets(task)
    assert jobs.inspect(root / "run", verify=True)[key] > least
    count, summary = (
        jobs.inspect(inputs["unlabeled"])["images"],
        jobs.stats(root / "labels", precision=0.5, similar=True),
    )
    assert summary["images"] == count
    on_val = jobs.stats(root / "val-labels")
    if task == "detection":
        assert on_val["estimated_accuracy"] in (None, pytest.approx(on_val["precision"] or 0, abs=3))
    else:
        assert on_val["estimated_accuracy"] == pytest.approx(on_val["validation_accuracy"], abs=3)
    for by in ("reliable", "balanced", "unsure", "odd"):
        assert jobs.select(root / "labels", tmp_path / by, by=by, count=3, keep_leaks=True)["images"] == 3
    assert jobs.select(root / "val-labels", tmp_path / "errors", by="errors", count=3)["images"] == 3
    assert jobs.inspect(tmp_path / "errors", verify=True)["labeled"]
    jobs.export(root / "labels", tmp_path / "pictures", format="overlay")
    assert len(list((tmp_path / "pictures").rglob("*.jpg"))) == count
    for source in ("run", "labels", "val-labels"):
        page = jobs.report(root / source, out=tmp_path / f"{source}.html")
        text = (tmp_path / f"{source}.html").read_text()
        assert "mIoU" not in text
        assert page["findings"]
        assert ("data:image/jpeg;base64,/9j/" in text) == (source != "run")

    settings = SETTINGS[task] | {"batch": 2, "probe": False}
    again = jobs.train(
        labeled=inputs["labeled"], unlabeled=tmp_path / "reliable", out=tmp_path / "2", steps=2, settings=settings
    )
    assert again["method"] == "self-training"
    sweep = jobs.scale(**inputs, out=tmp_path / "sweep", sizes=[4], seeds=1, steps=2, workers=1, settings=settings)
    assert [row["size"] for row in sweep["sizes"]] == [0, 4]
    assert "mIoU" not in str(jobs.report(tmp_path / "sweep")) + (tmp_path / "sweep/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("task", GOALS)
def test_two_actors_label_a_pool_in_s3_as_one_process_does(task, done, task_sets, s3, tmp_path):
    source = task_sets(task)["unlabeled"].with_name("unlabeled-files")
    jobs.pack(source, f"{s3.url}/pool", task=task, unlabeled=True, shard_size=4)
    ran = run_cli(
        "label", done(task) / "run", f"{s3.url}/pool", f"{s3.url}/labels", "--workers=2", "--set=precision=fp32"
    )
    assert ran.returncode == 0, ran.stderr
    ours, theirs = (jobs.stats(labels) for labels in (f"{s3.url}/labels", done(task) / "labels"))
    assert ours["confidence_percent"] == pytest.approx(theirs["confidence_percent"], abs=0.05)
    assert jobs.select(f"{s3.url}/labels", f"{s3.url}/best", count=3, keep_leaks=True)["images"] == 3
    assert jobs.export(f"{s3.url}/best", f"{s3.url}/out")["images"] == 3
    assert jobs.report(f"{s3.url}/labels")["bytes"]


def test_exported_boxes_score_as_eval_says(done, task_sets, tmp_path):
    root, val = done("detection"), task_sets("detection")["val"]
    jobs.export(val, tmp_path / "truth.json")
    jobs.export(root / "val-labels", tmp_path / "found.json")
    truth, found = COCO(tmp_path / "truth.json"), json.loads((tmp_path / "found.json").read_text())
    ids = {image["file_name"]: image["id"] for image in truth.dataset["images"]}
    own = {image["id"]: ids[image["file_name"]] for image in found["images"]}
    evaluation = COCOeval(
        truth, truth.loadRes([x | {"image_id": own[x["image_id"]]} for x in found["annotations"]]), "bbox"
    )
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    scores = jobs.eval(root / "run", val, settings=FP32)
    assert [scores["ap"], scores["ap50"]] == pytest.approx(100 * evaluation.stats[:2], abs=0.01)
    jobs.export(root / "val-labels", tmp_path / "sure.json", threshold=0.2)
    sure = json.loads((tmp_path / "sure.json").read_text())["annotations"]
    assert 0 < len(sure) == sum(x["score"] >= 0.2 for x in found["annotations"]) < len(found["annotations"])
    jobs.pack(val.with_name("val-files"), tmp_path / "again", task="detection", masks=tmp_path / "truth.json")
    assert stored(tmp_path / "again", "boxes") == stored(val, "boxes")


def test_the_reliable_images_are_those_with_sure_boxes(done, tmp_path):
    labels = done("detection") / "val-labels"
    sure = {
        name: [x["score"] for x in json.loads(own) if x["score"] >= 0.5]
        for name, own in stored(labels, "boxes").items()
    }
    ranked = jobs.select(labels, tmp_path, keep_leaks=True)["first"]
    assert [row["score"] for row in ranked] == pytest.approx(
        [np.mean(sure[row["name"]] or 0) for row in ranked], abs=0.006
    )
    assert ranked[0]["score"] >= ranked[-1]["score"] == 0


def test_volumes_come_back_with_their_geometry_and_score_as_eval_says(done, task_sets, tmp_path):
    root, val, dice = done("medical"), task_sets("medical")["val"], []
    jobs.export(root / "val-labels", tmp_path)
    for truth in sorted(val.with_name("val-files").glob("labelsTr/*")):
        ours, theirs = nibabel.load(tmp_path / "imagesTr" / truth.name), np.asarray(nibabel.load(truth).dataobj)
        assert (ours.get_data_dtype(), ours.header.get_zooms()) == (np.uint8, (2, 1.5, 3))
        np.testing.assert_allclose(ours.affine, AFFINE)
        mask = np.asarray(ours.dataobj)
        dice.append(
            [200 * ((mask == k) & (theirs == k)).sum() / ((mask == k).sum() + (theirs == k).sum()) for k in (1, 2)]
        )
    assert jobs.eval(root / "run", val, settings=FP32)["dice"] == pytest.approx(np.mean(dice), abs=0.01)
    predicted = jobs.load(root / "run", settings=FP32).predict(truth.parents[1] / "imagesTr" / truth.name)
    assert (predicted.mask == mask).mean() > 0.999


def test_loose_volumes_are_labelled_as_packed_ones(done, task_sets, tmp_path):
    root, source = done("medical"), task_sets("medical")["unlabeled"].with_name("unlabeled-files")
    assert [jobs.label(root / "run", source, tmp_path / "labels", settings=FP32)["resumed_from"] for _ in "12"] == [
        0,
        24,
    ]
    ours, theirs = stored_planes(tmp_path / "labels"), stored_planes(root / "labels")
    assert all((ours[name] == theirs[name]).mean() > 0.995 for name in theirs)
    jobs.label(root / "run", source / "imagesTr/case_10.nii.gz", tmp_path / "one")
    jobs.export(tmp_path / "one", tmp_path / "out")
    assert nibabel.load(tmp_path / "out/case_10.nii.gz").shape == (26, 20, 3)
    with pytest.raises(jobs.UserError, match="already holds other files"):
        jobs.label(root / "run", source, tmp_path / "out")


def test_no_volume_is_split(done, task_sets, tmp_path):
    root, inputs = done("medical"), task_sets("medical")
    assert jobs.select(root / "labels", tmp_path / "some", count=4, keep_leaks=True)["images"] == 6
    assert jobs.export(tmp_path / "some", tmp_path / "out")["images"] == 6
    with pytest.raises(jobs.UserError, match=r"both hold slices of case_\d"):
        jobs.train(**inputs | {"val": inputs["labeled"]}, out=tmp_path / "run")
    jobs.label(root / "run", inputs["unlabeled"], tmp_path / "cut", limit=2)
    with pytest.raises(jobs.UserError, match="do not make up the volume"):
        jobs.export(tmp_path / "cut", tmp_path / "partial")


def test_classes_export_as_a_table_that_a_spreadsheet_does_not_run(done, tmp_path):
    root, source = done("classification"), task_sources.write("classification", tmp_path / "files", range(3))
    shutil.copy(source / "box/1.png", source / '=cmd(1),"x".png')
    jobs.label(root / "run", source, tmp_path / "labels")
    jobs.export(tmp_path / "labels", tmp_path)
    with (tmp_path / "labels.csv").open() as file:
        rows = {row["name"]: row for row in csv.DictReader(file)}
    expected = {"ground/0.png": "ground", "box/1.png": "box", "bar/2.png": "bar", '\'=cmd(1),"x".png': "box"}
    assert {name: row["class"] for name, row in rows.items()} == expected
    own = jobs.load(root / "run").predict(source / "bar/2.png")
    assert (own.name, own.confidence) == ("bar", pytest.approx(float(rows["bar/2.png"]["confidence"]), abs=0.02))


def test_loose_pairs_are_labelled_as_packed_ones(done, task_sets, tmp_path):
    root, source = done("change"), task_sets("change")["unlabeled"].with_name("unlabeled-files")
    for _ in range(2):
        jobs.label(root / "run", source, tmp_path, settings=FP32)
    ours, theirs = stored_planes(tmp_path), stored_planes(root / "labels")
    assert all((ours[name] == theirs[name]).mean() > 0.999 for name in theirs)
    own = jobs.load(root / "run", settings=FP32).predict(source / "A/10.png", Image.open(source / "B/10.png"))
    assert (own.mask == theirs["A/10.png"]).mean() > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("task", ["change", "medical", "classification"])
def test_onnx_and_openvino_give_the_same_labels(task, done, task_sets, tmp_path):
    root, pool, target = done(task), task_sets(task)["unlabeled"], "cls" if task == "classification" else "mask"
    jobs.export(root / "run", tmp_path, format="onnx")
    jobs.label(root / "run", pool, tmp_path / "compiled", settings=FP32 | {"compile": True})
    session, parts = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        json.loads((pool / "manifest.json").read_text())["parts"],
    )
    read = stored_planes if target == "mask" else lambda labels: {k: int(x) for k, x in stored(labels, "cls").items()}
    for name, expected in read(root / "labels").items():
        pixels = pixels_of({part: stored(pool, part)[name] for part in parts})
        assert np.mean(session.run(None, {"image": pixels})[0] == expected) > 0.995
        assert np.mean(read(tmp_path / "compiled")[name] == expected) > 0.995


def test_mixing_tasks_up_is_refused(done, task_sets, sets, tmp_path):
    put(tmp_path / "loose/a.nii", b"")
    for call, message in [
        (lambda: jobs.eval(done("classification") / "run", sets.val), "is for segmentation"),
        (lambda: jobs.label(done("change") / "run", sets.pool, tmp_path / "x"), "again with --task change"),
        (
            lambda: jobs.label(done("medical") / "run", tmp_path / "loose", tmp_path / "x", dry_run=True),
            "pack --task medical",
        ),
        (lambda: jobs.train(**task_sets("change") | {"unlabeled": sets.pool}, out=tmp_path / "x"), "--task change"),
        (lambda: jobs.export(done("detection") / "labels", tmp_path / "x", format="png"), "Choose from: coco"),
        (lambda: jobs.load(done("detection") / "run", settings={"flip": True}), "apply to masks"),
        (lambda: jobs.load(done("change") / "run").predict(np.zeros((9, 9), np.uint8)), "two images"),
    ]:
        with pytest.raises(jobs.UserError, match=message):
            call()
    assert not (tmp_path / "x").exists()
