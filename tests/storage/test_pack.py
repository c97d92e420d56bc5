import json
import os
import shutil
import tarfile

import numpy as np
import pytest
import webdataset
from builders import encoded, flip_byte, put, read_index, scene, snapshot, stored, stored_planes, write_scenes
from labelmill import jobs
from labelmill.jobs import UserError
from labelmill.storage import packing


def test_webdataset_and_tarfile_read_the_shards(tmp_path):
    options = write_scenes(tmp_path, 5)
    put(tmp_path / "pictures/a.v1/img.2.0.JPG", scene(9)[0])
    put(tmp_path / "truth/a.v1/img.2.0.png", scene(9)[1])
    result = jobs.pack(tmp_path / "pictures", tmp_path / "set", **options, shard_size=4)
    assert (result["images"], result["shards"]) == (6, 2)

    tars = sorted((tmp_path / "set/shards").iterdir())
    samples = list(webdataset.WebDataset([str(tar) for tar in tars], shardshuffle=False))
    rows = read_index(tmp_path / "set")
    assert [sample["__key__"] for sample in samples] == [row["key"] for row in rows]
    assert {row["name"]: s["jpg"] for row, s in zip(rows, samples, strict=True)} == snapshot(tmp_path / "pictures")
    assert [sample["mask.png"] for sample in samples] == list(snapshot(tmp_path / "truth").values())
    with tarfile.open(tars[0]) as tar:
        assert [member.offset_data for member in tar][::2] == [row["image_offset"] for row in rows[:4]]
    pixels = np.bincount(np.concatenate([mask.ravel() for mask in stored_planes(tmp_path / "set").values()]))
    assert [row["pixels"] for row in result["classes"]] == pixels.tolist()


def test_hidden_and_system_files_are_passed_over(tmp_path):
    options = write_scenes(tmp_path, 2)
    for junk in (
        "._000.jpg",
        ".cache/x.jpg",
        "__MACOSX/000.jpg",
        "Thumbs.db",
        "notes.txt",
        "sub/.ipynb_checkpoints/0.png",
    ):
        put(tmp_path / "pictures" / junk, b"junk")
    (tmp_path / "pictures/loop").symlink_to(tmp_path / "pictures")
    result = jobs.pack(tmp_path / "pictures", tmp_path / "set", **options)
    assert (result["images"], result["skipped"]) == (2, 0)


def test_corrupt_images_are_skipped_with_reasons_up_to_a_share(tmp_path):
    options, whole = write_scenes(tmp_path, 40), encoded(scene(0)[0], "JPEG")
    put(tmp_path / "pictures/001.jpg", whole[:-300])
    put(tmp_path / "pictures/002.jpg", b"<html>404</html>")
    put(tmp_path / "truth/003.png", encoded(scene(0)[1])[:50])
    with pytest.raises(UserError, match=r"3 of 40 images are unusable.*--max-bad"):
        jobs.pack(tmp_path / "pictures", tmp_path / "set", **options, max_bad=0.05)
    result = jobs.pack(tmp_path / "pictures", tmp_path / "set", **options)
    reasons = [row["reason"] for row in result["skipped_images"]]
    assert result["images"] == 37
    assert ["truncated" in reasons[0], "not an image" in reasons[1], "its mask" in reasons[2]] == [True] * 3

    before = snapshot(tmp_path / "set")
    assert jobs.pack(tmp_path / "pictures", tmp_path / "set", **options)["skipped"] == 3
    assert snapshot(tmp_path / "set") == before
    put(tmp_path / "pictures/001.jpg", whole)
    assert jobs.pack(tmp_path / "pictures", tmp_path / "set", **options)["skipped"] == 2


def test_adding_images_makes_a_generation_and_rewrites_nothing(tmp_path):
    options = write_scenes(tmp_path, 3, first=10)
    jobs.pack(tmp_path / "pictures", tmp_path / "set", **options)
    before = snapshot(tmp_path / "set")
    write_scenes(tmp_path, 2)
    os.utime(tmp_path / "pictures/010.jpg", (0, 0))
    result = jobs.pack(tmp_path / "pictures", tmp_path / "set", **options)
    assert (result["images"], result["generation"], result["resumed_from"]) == (5, 2, 3)
    del before["manifest.json"]
    assert snapshot(tmp_path / "set").items() >= before.items()
    assert stored(tmp_path / "set", "image") == snapshot(tmp_path / "pictures")


def test_changed_files_or_settings_are_refused_not_ignored(tmp_path):
    options = write_scenes(tmp_path, 3)
    jobs.pack(tmp_path / "pictures", tmp_path / "set", **options)
    before = snapshot(tmp_path / "set")
    with pytest.raises(UserError, match="with another mask"):
        jobs.pack(tmp_path / "pictures", tmp_path / "set", **options, ignore=2)
    with pytest.raises(UserError, match=r"has labels, and .* has none"):
        jobs.pack(tmp_path / "pictures", tmp_path / "set")
    put(tmp_path / "pictures/001.jpg", scene(77)[0])
    with pytest.raises(UserError, match=r"001\.jpg with another image"):
        jobs.pack(tmp_path / "pictures", tmp_path / "set", **options)
    assert snapshot(tmp_path / "set") == before


def test_an_interrupted_pack_continues(tmp_path, monkeypatch):
    options, load = write_scenes(tmp_path, 9) | {"shard_size": 3}, packing.load_image
    jobs.pack(tmp_path / "pictures", tmp_path / "whole", **options)
    with monkeypatch.context() as patch:
        patch.setattr(
            packing, "load_image", lambda entry, rule: 1 / 0 if entry.name == "007.jpg" else load(entry, rule)
        )
        with pytest.raises(ZeroDivisionError):
            jobs.pack(tmp_path / "pictures", tmp_path / "cut", **options)
    with pytest.raises(UserError, match="partly packed"):
        jobs.inspect(tmp_path / "cut")
    other = shutil.copytree(tmp_path / "cut", tmp_path / "other")
    assert jobs.pack(tmp_path / "pictures", tmp_path / "cut", **options)["resumed_from"] == 6
    assert snapshot(tmp_path / "cut") == snapshot(tmp_path / "whole")
    assert jobs.pack(tmp_path / "pictures", other, **options, ignore=2)["classes"][2]["pixels"] == 0


def test_a_folder_with_other_files_is_not_an_output(tmp_path):
    write_scenes(tmp_path, 1)
    put(tmp_path / "set/shards/000000.tar", "mine")
    with pytest.raises(UserError, match="already holds other files"):
        jobs.pack(tmp_path / "pictures", tmp_path / "set")
    assert snapshot(tmp_path / "set") == {"shards/000000.tar": b"mine"}


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "index"])
def test_verify_names_the_damaged_file(sets, tmp_path, damage):
    copy = shutil.copytree(sets.val, tmp_path / "copy")
    file = copy / ("index/000001.parquet" if damage == "index" else "shards/000001.tar")
    assert jobs.inspect(copy, verify=True)["verified"]
    if damage == "flip":
        flip_byte(file, read_index(copy)[4]["mask_offset"] + 5)
    elif damage == "delete":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-1024])
    with pytest.raises(UserError, match=file.name):
        jobs.inspect(copy, verify=True)


def test_a_newer_format_is_refused(sets, tmp_path):
    manifest = json.loads((sets.val / "manifest.json").read_text())
    put(tmp_path / "manifest.json", json.dumps(manifest | {"version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        jobs.inspect(tmp_path)


def test_images_shared_with_a_neighbouring_set_are_pointed_out(tmp_path, capsys):
    jobs.pack(tmp_path / "pictures", tmp_path / "sets/val", **write_scenes(tmp_path, 2))
    assert "also appear" not in capsys.readouterr().err
    write_scenes(tmp_path, 5)
    jobs.pack(tmp_path / "pictures", tmp_path / "sets/pool")
    assert "2 images of" in capsys.readouterr().err
