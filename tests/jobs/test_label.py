import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from builders import (
    TINY,
    flip_byte,
    put,
    read_index,
    scene,
    snapshot,
    stored,
    stored_planes,
    undecodable_jpeg,
    write_scenes,
    write_tar,
)
from labelmill import jobs
from labelmill.jobs import UserError
from labelmill.models.segmenter import Segmenter
from labelmill.storage.location import Location
from labelmill.storage.pools import Pool
from PIL import Image

FP32 = {"settings": {"precision": "fp32"}}


def test_masks_are_full_size_and_right(labels, sets):
    masks = stored_planes(labels)
    assert stored(labels, "image") == snapshot(sets.pictures)
    right = [(mask == scene(int(name[:3]), mask.shape[::-1])[1]).mean() for name, mask in masks.items()]
    assert all(mask.shape[::-1] == Image.open(sets.pictures / name).size for name, mask in masks.items())
    assert np.mean(right) > 0.85
    samples = list(webdataset.WebDataset([str(tar) for tar in labels.glob("shards/*.tar")], shardshuffle=False))
    assert [{"mask.png", "confidence.png"} <= sample.keys() for sample in samples] == [True] * 17
    assert jobs.inspect(labels, verify=True)["complete"]


def test_statistics_agree_with_the_stored_maps(labels):
    masks, percents = stored_planes(labels), stored_planes(labels, "confidence")
    images, classes = (pq.read_table(labels / "stats" / kind).to_pylist() for kind in ("images", "classes"))
    assert sorted(row["name"] for row in images) == sorted(masks)
    assert len(classes) == sum(len(np.unique(mask)) for mask in masks.values())
    for row in images + classes:
        own = percents[row["name"]][masks[row["name"]] == row["class_id"] if "class_id" in row else slice(None)]
        assert row["count"] == own.size
        assert row["histogram"] == np.bincount(own.ravel(), minlength=100).tolist()
        assert own.mean() <= 100 * row["confidence"] <= own.mean() + 1
        assert 0 <= row["entropy"] <= np.log(3)

    ids, percent = (np.concatenate([planes[name].ravel() for name in masks]) for planes in (masks, percents))
    summary = jobs.stats(labels, threshold=0.8)
    assert (summary["images"], summary["pixels"]) == (17, ids.size)
    assert summary["kept_percent"] == pytest.approx(100 * (percent >= 80).mean())
    assert [row["percent"] for row in summary["classes"]] == pytest.approx(100 * np.bincount(ids) / ids.size)
    assert summary["classes"][1]["kept_percent"] == pytest.approx(100 * (percent[ids == 1] >= 80).mean())
    with pytest.raises(UserError, match=r"as in 0\.95"):
        jobs.stats(labels, threshold=95)


def test_confidence_maps_can_be_smaller_or_left_out(run, labels, sets, tmp_path):
    jobs.label(run, sets.pool, tmp_path / "small", settings={"confidence_scale": 0.2, "precision": "fp32"})
    jobs.label(run, sets.pool, tmp_path / "none", settings={"confidence_scale": 0, "precision": "fp32"})
    assert stored_planes(tmp_path / "small", "confidence")["102.jpg"].shape == (9, 12)
    assert "confidence_file" not in read_index(tmp_path / "none")[0]
    assert jobs.stats(tmp_path / "none") == jobs.stats(tmp_path / "small") == jobs.stats(labels)


def test_a_rerun_does_only_what_is_missing(run, labels, sets, tmp_path):
    out = shutil.copytree(labels, tmp_path / "labels")
    assert jobs.label(run, sets.pool, out, **FP32)["resumed_from"] == 17
    (out / "index/000001.parquet").unlink()  # outputs without a marker
    (out / "shards/000002.tar").write_bytes(b"cut short")  # a marker without its outputs
    assert jobs.stats(out)["images"] == 7
    assert jobs.label(run, sets.pool, out, **FP32)["resumed_from"] == 7
    assert snapshot(out) == snapshot(labels)


def test_a_grown_pool_adds_one_row_for_each_new_image(run, tmp_path):
    for count, first in ((5, 10), (3, 0)):
        write_scenes(tmp_path, count, first)
        jobs.pack(tmp_path / "pictures", tmp_path / "pool")
        results = [jobs.label(run, tmp_path / pool, tmp_path / f"of-{pool}") for pool in ("pool", "pictures")]
    assert [(result["resumed_from"], result["images"]) for result in results] == [(5, 8)] * 2
    assert pq.read_table(tmp_path / "of-pictures/stats/images").num_rows == 8
    assert stored(tmp_path / "of-pool", "mask") == stored(tmp_path / "of-pictures", "mask")


def test_other_models_settings_and_pools_never_mix(run, labels, sets, tmp_path):
    before = snapshot(labels)
    jobs.train(labeled=sets.labeled, out=tmp_path / "other", steps=1, settings=TINY)
    for model, pool, settings, message in [
        (tmp_path / "other", sets.pool, {}, "digest of the model's weights was"),
        (run, sets.pool, {"flip": True}, "flip was False and is now True"),
        (run, sets.val.parent / "c/pictures", {}, "lacks or that have changed"),
        (run, sets.val, {}, "whether the pool has true labels was False"),
        (run, sets.pool, {"crop": 56}, "not a setting of `label`"),
    ]:
        with pytest.raises(UserError, match=message):
            jobs.label(model, pool, labels, settings=settings)
    assert snapshot(labels) == before


def test_a_folder_may_move_but_its_images_may_not_change(run, tmp_path):
    write_scenes(tmp_path, 3)
    jobs.label(run, tmp_path / "pictures", tmp_path / "labels")
    moved = (tmp_path / "pictures").rename(tmp_path / "moved")
    assert jobs.label(run, moved, tmp_path / "labels")["resumed_from"] == 3
    assert jobs.inspect(tmp_path / "labels", verify=True)["verified"]
    put(moved / "001.jpg", scene(50)[0])
    with pytest.raises(UserError, match=r"have changed, such as 001\.jpg"):
        jobs.label(run, moved, tmp_path / "labels")


def test_corrupt_images_are_listed_and_taken_up_once_mended(run, tmp_path):
    write_scenes(tmp_path, 18)
    put(tmp_path / "pictures/bad.jpg", undecodable_jpeg())
    put(tmp_path / "pictures/empty.png", b"")
    with pytest.raises(UserError, match="2 of 20 images are unusable"):
        jobs.label(run, tmp_path / "pictures", tmp_path / "labels", settings={"max_bad": 0.01})
    result = jobs.label(run, tmp_path / "pictures", tmp_path / "labels")
    assert (result["images"], result["resumed_from"]) == (18, 20)
    assert {"name": "empty.png", "reason": "the file is empty"} in result["skipped_images"]
    put(tmp_path / "pictures/bad.jpg", scene(0)[0])
    result = jobs.label(run, tmp_path / "pictures", tmp_path / "labels")
    assert (result["images"], result["skipped"], result["resumed_from"]) == (19, 1, 19)


def test_a_damaged_shard_is_set_aside_and_the_rest_finishes(run, labels, sets, tmp_path):
    pool = shutil.copytree(sets.pool, tmp_path / "pool")
    flip_byte(pool / "shards/000001.tar", 1000)
    with pytest.raises(UserError, match=r"1 shards were set aside.*000001\.tar fails its checksum"):
        jobs.label(run, pool, tmp_path / "labels", **FP32)
    assert jobs.inspect(tmp_path / "labels")["images"] == 10
    flip_byte(pool / "shards/000001.tar", 1000)
    assert jobs.label(run, pool, tmp_path / "labels", **FP32)["resumed_from"] == 10
    assert stored(tmp_path / "labels", "mask") == stored(labels, "mask")


def test_a_pool_may_be_a_folder_tars_or_one_image(run, labels, sets, tmp_path):
    files, expected = list(snapshot(sets.pictures).items()), stored(labels, "mask")
    write_tar(tmp_path / "tars/part-0.tar", files[:9])
    write_tar(tmp_path / "tars/part-1.tar", files[9:])
    for number, pool in enumerate((sets.pictures, tmp_path / "tars", tmp_path / "tars/part-{0..1}.tar")):
        jobs.label(run, pool, tmp_path / str(number), **FP32)
        assert stored(tmp_path / str(number), "mask") == expected
    jobs.label(run, sets.pictures / "103.jpg", tmp_path / "one", **FP32)
    assert stored(tmp_path / "one", "mask") == {"103.jpg": expected["103.jpg"]}


def test_labels_are_a_data_set_again(run, labels, tmp_path):
    assert jobs.eval(run, labels, **FP32)["miou"] == 100
    assert jobs.train(labeled=labels, unlabeled=labels, out=tmp_path, steps=2, settings=TINY)["steps"] == 2


def test_predicting_in_python(run, labels, sets):
    model, path = jobs.load(run, **FP32), sets.pictures / "101.jpg"
    assert model.classes == ["ground", "box", "bar"]
    for image in (path, str(path), Image.open(path), np.asarray(Image.open(path))):
        result = model.predict(image)
        assert np.array_equal(result.mask, stored_planes(labels)["101.jpg"])
    assert np.abs(100 * result.confidence - stored_planes(labels, "confidence")["101.jpg"] - 0.5).max() < 0.51
    assert result.overlay().size == Image.open(path).size
    with pytest.raises(UserError, match="Give uint8"):
        model.predict(np.zeros((3, 40, 40), np.float32))


def test_a_limit_can_be_raised_later(run, labels, sets, tmp_path):
    assert jobs.label(run, sets.pool, tmp_path, limit=9, **FP32)["images"] == 9
    assert sorted(stored(tmp_path, "mask")) == sorted(stored(labels, "mask"))[:9]
    assert jobs.label(run, sets.pool, tmp_path, **FP32)["resumed_from"] == 9
    assert stored(tmp_path, "mask") == stored(labels, "mask")


def test_batches_are_split_when_memory_runs_out(run, labels, sets, tmp_path, monkeypatch):
    forward, sizes = Segmenter.predict, []

    def limited(self, images):
        sizes.append(len(images))
        if len(images) > most:
            raise torch.OutOfMemoryError
        return forward(self, images)

    monkeypatch.setattr(Segmenter, "predict", limited)
    most = 0
    with pytest.raises(UserError, match="does not fit the device's memory"):
        jobs.label(run, sets.pool, tmp_path, **FP32)
    most = 1
    jobs.label(run, sets.pool, tmp_path, **FP32)
    assert (max(sizes), sizes[-1]) == (3, 1)
    assert stored(tmp_path, "mask") == stored(labels, "mask")


def test_the_file_that_nodes_must_see_is_no_link_to_nowhere(tmp_path):
    put(tmp_path / "b.jpg", scene(0)[0])
    (tmp_path / "a.jpg").symlink_to(tmp_path / "nowhere")
    assert Pool.open(Location.of(tmp_path), "segmentation").some_file().name == "b.jpg"
