import json
import sys

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from builders import put, scene, snapshot, stored_planes, write_scenes
from hypothesis import given
from hypothesis import strategies as st
from labelmill import jobs
from labelmill.jobs import UserError
from labelmill.storage import exports, pictures
from labelmill.storage.dataset import Dataset
from PIL import Image, ImageOps
from pycocotools.coco import COCO


def test_png_has_a_palette_and_the_images_names(labels, tmp_path):
    assert jobs.export(labels, tmp_path)["images"] == 17
    masks = stored_planes(labels)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(name.replace(".jpg", ".png") for name in masks)
    for name, mask in masks.items():
        written = Image.open(tmp_path / name.replace(".jpg", ".png"))
        assert written.mode == "P"
        assert written.getpalette()[:9] == [0, 0, 0, 128, 0, 0, 0, 128, 0]
        assert np.array_equal(written, mask)


def test_a_threshold_turns_unsure_pixels_into_ignore(labels, sets, tmp_path):
    jobs.export(labels, tmp_path / "sure", threshold=0.9)
    written = np.concatenate([np.asarray(Image.open(path)).ravel() for path in (tmp_path / "sure").iterdir()])
    assert 0 < (written != 255).mean() < 1
    assert 100 * (written != 255).mean() == pytest.approx(jobs.stats(labels, threshold=0.9)["kept_percent"])
    with pytest.raises(UserError, match="needs confidence maps"):
        jobs.export(sets.val, tmp_path / "never", threshold=0.9)


def test_dots_suffixes_and_folders_never_collide(run, tmp_path):
    names = ["a.v1/img.2.0.jpg", "a.v1/img.2.1.jpg", "b/img.2.0.jpg", "same.jpg", "same.png", "x y/ü.JPEG"]
    for number, name in enumerate(names):
        put(tmp_path / "in" / name, scene(number, (40 + number, 30))[0])
    jobs.pack(tmp_path / "in", tmp_path / "pool")
    jobs.label(run, tmp_path / "pool", tmp_path / "labels")
    jobs.export(tmp_path / "labels", tmp_path / "out")
    expected = ["a.v1/img.2.0.png", "a.v1/img.2.1.png", "b/img.2.0.png", "same.jpg.png", "same.png.png", "x y/ü.png"]
    assert list(snapshot(tmp_path / "out")) == expected
    assert [Image.open(tmp_path / "out" / name).width for name in expected] == [40, 41, 42, 43, 44, 45]


@given(st.sets(st.from_regex(r"[aA](\.(jpg|png|JPG|0|1)){0,3}\.(jpg|png)", fullmatch=True), min_size=1, max_size=30))
def test_file_names_are_always_distinct(names):
    files = exports.file_names(pa.chunked_array([sorted(names)]), ".png").to_pylist()
    assert len({file.lower() for file in files}) == len(names)


def test_it_resumes_and_never_overwrites(labels, tmp_path, monkeypatch):
    jobs.export(labels, tmp_path / "whole")
    calls = []

    def failing(sample, least):
        calls.append(sample)
        if len(calls) == 10:
            raise OSError("disk full")
        return sample.parts["mask"]

    monkeypatch.setitem(exports.FORMATS, "png", exports.Format(failing, ".png"))
    with pytest.raises(OSError, match="disk full"):
        jobs.export(labels, tmp_path / "cut")
    assert jobs.export(labels, tmp_path / "cut")["resumed_from"] == 9
    assert len(calls) == 10 + 10
    assert snapshot(tmp_path / "cut") == snapshot(tmp_path / "whole")

    mine = put(tmp_path / "cut/104.png", "corrected by me")
    with pytest.raises(UserError, match=r"104\.png exists with other contents"):
        jobs.export(labels, tmp_path / "cut")
    assert mine.read_text() == "corrected by me"


def test_overlays_tint_the_image(labels, sets, tmp_path):
    jobs.export(labels, tmp_path, format="overlay")
    image, mask = np.asarray(Image.open(sets.pictures / "100.jpg")), stored_planes(labels)["100.jpg"]
    expected = 0.45 * image + 0.55 * np.frombuffer(pictures.TINTS, np.uint8).reshape(-1, 3)[mask]
    assert np.abs(np.asarray(Image.open(tmp_path / "100.jpg")) - expected).mean() < 6


def test_pycocotools_reads_the_same_masks(labels, tmp_path):
    jobs.export(labels, tmp_path / "labels.json", format="coco")
    assert [path.name for path in tmp_path.iterdir()] == ["labels.json"]
    coco, masks = COCO(tmp_path / "labels.json"), stored_planes(labels)
    assert [category["name"] for category in coco.cats.values()] == ["ground", "box", "bar"]
    assert len(coco.imgs) == 17
    for image in coco.imgs.values():
        regions = coco.imgToAnns[image["id"]]
        assert np.array_equal(sum(coco.annToMask(r) * r["category_id"] for r in regions), masks[image["file_name"]])
        assert sum(region["area"] for region in regions) == image["width"] * image["height"]
    with pytest.raises(UserError, match="never overwritten"):
        jobs.export(labels, tmp_path / "labels.json", format="coco", threshold=0.9)


@pytest.mark.parametrize("first", ["background", "road"])
def test_a_coco_export_packs_to_the_same_classes_and_ignored_pixels(first, tmp_path):
    masks = {"a.png": [[0, 1, 2, 255]], "b.png": [[255, 255, 0, 0]], "c.png": [[255] * 4]}
    for number, (name, mask) in enumerate(masks.items()):
        put(tmp_path / "images" / name, np.full((1, 4, 3), number, np.uint8))
        put(tmp_path / "masks" / name, np.uint8(mask))
    put(tmp_path / "classes.txt", f"{first}\ncar\nsky")
    classes = tmp_path / "classes.txt"
    jobs.pack(tmp_path / "images", tmp_path / "set", masks=tmp_path / "masks", classes=classes, ignore=255)
    jobs.export(tmp_path / "set", tmp_path / "set.json", format="coco")
    for again, named in ((tmp_path / "again", None), (tmp_path / "named", classes)):
        jobs.pack(tmp_path / "images", again, masks=tmp_path / "set.json", classes=named)
        assert {name: mask.tolist() for name, mask in stored_planes(again).items()} == masks
        assert Dataset.open(again).manifest.classes == [first, "car", "sky"]


def test_a_coco_export_keeps_its_work_when_the_last_write_fails(labels, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(exports.FORMATS, "coco", exports.FORMATS["coco"]._replace(document=lambda *_: 1 / 0))
        with pytest.raises(ZeroDivisionError):
            jobs.export(labels, tmp_path, format="coco")
    assert jobs.export(labels, tmp_path, format="coco")["resumed_from"] == 17


def test_cityscapes_submission_ids(labels, tmp_path):
    put(tmp_path / "images/a.png", np.zeros((1, 20, 3), np.uint8))
    put(tmp_path / "masks/a.png", np.uint8([[*range(19), 255]]))
    jobs.pack(tmp_path / "images", tmp_path / "set", masks=tmp_path / "masks")
    jobs.export(tmp_path / "set", tmp_path / "out", format="cityscapes")
    expected = [7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33, 0]
    assert np.asarray(Image.open(tmp_path / "out/a.png")).tolist() == [expected]
    with pytest.raises(UserError, match="19 classes"):
        jobs.export(labels, tmp_path / "never", format="cityscapes")


def test_written_masks_lie_on_the_upright_image(run, tmp_path):
    image, truth = scene(3, (70, 42))
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(image).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif)
    assert ImageOps.exif_transpose(Image.open(tmp_path / "turned.jpg")).size == (70, 42)
    jobs.label(run, tmp_path / "turned.jpg", tmp_path / "labels")
    jobs.export(tmp_path / "labels", tmp_path / "out")
    assert (np.asarray(Image.open(tmp_path / "out/turned.png")) == truth).mean() > 0.85


def test_onnx_gives_the_same_masks_at_any_size(run, tmp_path):
    jobs.export(run, tmp_path / "model.onnx", format="onnx")
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    model = jobs.load(run, settings={"precision": "fp32"})
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    for size in [(60, 45), (5, 9), (518, 518), (333, 201), (900, 590)]:  # the last goes by window
        image = scene(7, size)[0]
        (mask, confidence), expected = session.run(None, {"image": image}), model.predict(image)
        assert (mask == expected.mask).mean() > 0.9995
        np.testing.assert_allclose(confidence, expected.confidence, atol=2e-3)


def test_a_missing_extra_is_named(run, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "labelmill.pipeline.onnx_model", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UserError, match="extra `onnx`"):
        jobs.export(run, tmp_path, format="onnx")


def test_a_packed_set_exports_its_masks(tmp_path):
    jobs.pack(tmp_path / "pictures", tmp_path / "set", **write_scenes(tmp_path, 2))
    jobs.export(tmp_path / "set", tmp_path / "out")
    assert np.array_equal(Image.open(tmp_path / "out/001.png"), scene(1)[1])
