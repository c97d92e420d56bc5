"""The sources of detection, change detection, medical slices and classification."""

import io
import json

import h5py
import nibabel
import numpy as np
import pytest
import task_sources
from builders import encoded, put, read_index, scene, stored, stored_planes, write_tar
from hypothesis import given
from hypothesis import strategies as st
from labelmill import jobs
from labelmill.jobs import UserError
from labelmill.storage.errors import BadImageError
from labelmill.storage.sources.archives import File
from labelmill.storage.sources.voc_boxes import parse_xml
from labelmill.storage.volumes import read_volume
from PIL import Image, ImageOps
from task_sources import put_nifti, voc_xml


def boxes(dataset):
    return {name: json.loads(data) for name, data in stored(dataset, "boxes").items()}


def names(result):
    return [row["class"] for row in result["classes"]]


def test_bccd_as_it_comes(real_data, tmp_path, capsys):
    parts = [jobs.pack(real_data / "bccd", tmp_path / own, task="detection", split=own) for own in ("train", "val")]
    assert [part["images"] for part in parts] == [120, 40]
    assert names(parts[0]) == names(parts[1]) == ["Platelets", "RBC", "WBC"]
    assert [a["boxes"] + b["boxes"] for a, b in zip(*(part["classes"] for part in parts), strict=True)] == [
        152,
        1889,
        165,
    ]
    assert "1 boxes have no area" in capsys.readouterr().err


def test_cocos_boxes_with_crowds_and_an_empty_image(real_data, tmp_path):
    assert len(jobs.pack(real_data / "coco", tmp_path, task="detection", split="val")["classes"]) == 80
    ours, theirs = boxes(tmp_path), json.loads((real_data / "coco/annotations/instances_val2017.json").read_text())
    assert ours["val2017/000000226111.jpg"] == []
    assert (sum(map(len, ours.values())), sum("ignore" in box for own in ours.values() for box in own)) == (164, 3)
    (x, y, width, height), image = (theirs["annotations"][0][key] for key in ("bbox", "image_id"))
    assert ours[f"val2017/{image:012d}.jpg"][0]["box"] == pytest.approx([x, y, x + width, y + height])


def test_xml_as_people_have_it(tmp_path):
    typed = voc_xml([(" cat\r\n", (50.5, 40, 5, 70)), ("Dog", (3, 3, 3, 9)), ("dog", (1, 2, 3, 4))], (0, 0))
    put(tmp_path / "in/a.XML", "\ufeff<?xml version='1.0'?>\r\n" + typed.replace("object>", "Object>"))
    put(tmp_path / "in/b.xml", voc_xml([]))
    for name in "ab":
        put(tmp_path / f"in/{name}.jpg", scene(0)[0])
    assert names(jobs.pack(tmp_path / "in", tmp_path / "set", task="Detection")) == ["cat", "Dog"]
    expected = [{"class_id": 0, "box": [5, 40, 50.5, 45]}, {"class_id": 1, "box": [1, 2, 3, 4]}]
    assert boxes(tmp_path / "set") == {"a.jpg": expected, "b.jpg": []}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (voc_xml([("a", (1, 2, "3,5", 4))]), "not Pascal VOC XML"),
        (voc_xml([("a", (1, 2, "nan", 4))]), "not finite"),
        (voc_xml([("a", (1, 2, 3, 4))], (100, 100)), "is 100x100"),
        (voc_xml([("a", (100, 2, 130, 40))], (0, 0)), "a box outside"),
        ("<!DOCTYPE a [<!ENTITY x 'y'>]>" + voc_xml([]), "DOCTYPE"),
        (voc_xml([("a", (1, 2, 3, 4))])[:-5], "not Pascal VOC XML"),
    ],
    ids=range(6),
)
def test_bad_xml_is_named(text, message, tmp_path):
    put(tmp_path / "in/a.xml", text), put(tmp_path / "in/a.jpg", scene(0)[0])
    with pytest.raises(UserError, match=message) as error:
        jobs.pack(tmp_path / "in", tmp_path / "set", task="detection")
    assert "a.xml" in str(error.value)


@given(st.integers(0, 200), st.integers(0, 20), st.binary(max_size=8))
def test_damaged_xml_is_read_or_refused(tmp_path_factory, start, length, patch):
    data = voc_xml([("a", (1, 2, 3, 4))]).encode()
    file = put(tmp_path_factory.getbasetemp() / "fuzzed.xml", data[:start] + patch + data[start + length :])
    try:
        parsed = parse_xml(File(str(file), 300, 0))
    except UserError as error:
        parsed = str(error)
    assert parsed is None or "fuzzed.xml" in str(parsed)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_unturned_pixels_turn_with_them(orientation, tmp_path):
    pixels, exif = np.zeros((45, 60), np.uint8), Image.Exif()
    pixels[5:15, 10:40], exif[0x0112] = 255, orientation
    (
        put(tmp_path / "in/a.png", encoded(pixels, exif=exif)),
        put(tmp_path / "in/a.xml", voc_xml([("a", (10, 5, 40, 15))])),
    )
    jobs.pack(tmp_path / "in", tmp_path / "set", task="detection")
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "in/a.png"))
    assert boxes(tmp_path / "set")["a.png"][0]["box"] == list(upright.getbbox())


@pytest.mark.parametrize(("values", "expected"), [((0, 128, 254, 255), (0, 0, 0, 1)), ((0, 1, 1, 0), (0, 1, 1, 0))])
def test_both_conventions_for_change(values, expected, tmp_path):
    for folder in ("A", "B", "label"):
        put(tmp_path / f"in/train/{folder}/x.png", np.uint8([values]))
    assert names(jobs.pack(tmp_path / "in", tmp_path / "set", task="change", split="train")) == ["unchanged", "changed"]
    assert stored_planes(tmp_path / "set")["train/A/x.png"].tolist() == [list(expected)]


def test_pairs_that_do_not_pair_up_are_named(tmp_path):
    source = task_sources.write("change", tmp_path / "in", range(2))
    for mistake, message in [
        (lambda: put(source / "label/1.png", scene(0)[1] * 64), "holds the value 64"),
        (lambda: put(source / "B/1.png", scene(0, (50, 50))[0]), "differ in size"),
        ((source / "B/1.png").unlink, "no image of its name in the folder B"),
    ]:
        mistake()
        with pytest.raises(UserError, match=message):
            jobs.pack(source, tmp_path / "set", task="change")


def test_levir_as_it_comes(real_data, tmp_path):
    source = real_data / "change-detection/levir-cd"
    assert jobs.pack(source, tmp_path, task="change")["images"] == 11
    assert stored(tmp_path, "after")["A/val_27_0000_0256.jpg"] == (source / "B/val_27_0000_0256.jpg").read_bytes()


def test_the_hippocampus_keeps_every_value(real_data, tmp_path):
    assert jobs.pack(real_data / "hippocampus", tmp_path, task="medical")["images"] == 576
    slices, masks = stored(tmp_path, "image"), stored_planes(tmp_path)
    for name in ("hippocampus_001.nii.gz", "hippocampus_003.nii.gz"):
        image, mask = (
            nibabel.load(real_data / f"hippocampus/{own}/{name}").get_fdata() for own in ("imagesTr", "labelsTr")
        )
        assert np.array_equal(np.load(io.BytesIO(slices[f"imagesTr/{name}/0017"])).T, image[..., 17])
        assert np.array_equal(masks[f"imagesTr/{name}/0017"].T, mask[..., 17])
    assert jobs.pack(real_data / "hippocampus", tmp_path, task="medical")["generation"] == 1


def test_acdcs_slices_and_volumes_and_a_case_on_both_sides(tmp_path):
    def put_h5(name, shape):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with h5py.File(tmp_path / name, "w") as file:
            file["image"], file["label"] = np.random.default_rng(len(name)).random(shape), np.ones(shape, np.uint8)

    put_h5("slices/patient1_frame01_slice_2.h5", (9, 8)), put_h5("more/patient1_frame01_slice_10.h5", (9, 8))
    put_h5("volumes/patient2_frame01.h5", (3, 9, 8))
    for name in ("slices", "more", "volumes"):
        jobs.pack(tmp_path / name, tmp_path / f"{name}-set", task="medical")
    assert [(row["name"], row["width"]) for row in read_index(tmp_path / "slices-set")] == [
        ("patient1_frame01.h5/0002", 8)
    ]
    assert len(read_index(tmp_path / "volumes-set")) == 3
    with pytest.raises(UserError, match="both hold slices of patient1_frame01"):
        jobs.train(labeled=tmp_path / "slices-set", val=tmp_path / "more-set", out=tmp_path / "run")


def test_a_changed_or_misaligned_mask_is_refused_and_a_broken_volume_skipped(tmp_path):
    source = task_sources.write("medical", tmp_path / "in", range(3))
    put(source / "imagesTr/case_2.nii.gz", (source / "imagesTr/case_2.nii.gz").read_bytes()[:500])
    assert jobs.pack(source, tmp_path / "set", task="medical")["skipped"] == 1
    mask = np.asarray(nibabel.load(source / "labelsTr/case_1.nii.gz").dataobj).copy()
    mask[..., 2] = 1
    put_nifti(source / "labelsTr/case_1.nii.gz", mask)
    with pytest.raises(UserError, match="with another mask"):
        jobs.pack(source, tmp_path / "set", task="medical")
    put_nifti(source / "labelsTr/case_1.nii.gz", mask, np.eye(4))
    with pytest.raises(UserError, match=r"26x20x3 RAS, and .* ALS"):
        jobs.pack(source, tmp_path / "other", task="medical")


@given(st.integers(0, 360), st.binary(min_size=1, max_size=4))
def test_a_damaged_nifti_header_is_read_or_refused(start, patch):
    data = nibabel.Nifti1Image(np.ones((4, 5, 3), np.int16), np.eye(4)).to_bytes()
    try:
        dimensions = read_volume(data[:start] + patch + data[start + len(patch) :], "a.nii", "image").slices.ndim
    except BadImageError:
        dimensions = 3
    assert dimensions == 3


def test_cifar_from_its_archive(real_data, tmp_path):
    result = jobs.pack(real_data / "cifar10/cifar10-1500.tar.gz", tmp_path, task="classification", split="test")
    assert [row["images"] for row in result["classes"]] == [30] * 10
    assert stored(tmp_path, "cls")["test/bird/0003.jpg"] == b"2"


def test_a_class_may_be_called_train_and_there_may_be_a_thousand(tmp_path):
    image = encoded(scene(0, (4, 4))[0])
    source = write_tar(
        tmp_path / "in.tar", {f"wrapper/{name}/a.png": image for name in ["train", *map(str, range(999))]}
    )
    result = jobs.pack(source, tmp_path / "set", task="classification")
    assert (result["images"], names(result)[-1]) == (1000, "train")
    with pytest.raises(UserError, match="has the class '1', which --classes lacks"):
        jobs.pack(source, tmp_path / "other", task="classification", classes=put(tmp_path / "c.txt", "Train\n0"))


def test_no_image_takes_the_labels_of_a_namesake(tmp_path):
    for camera in ("one", "two"):
        put(tmp_path / f"in/{camera}/0.jpg", scene(0)[0])
    put(tmp_path / "in/one/0.xml", voc_xml([("a", (1, 2, 3, 4))]))
    with pytest.raises(UserError, match=r"no XML file .*: two/0\.jpg"):
        jobs.pack(tmp_path / "in", tmp_path / "set", task="detection")

    images = [
        {"id": n, "file_name": f"{folder}/0.jpg", "width": 60, "height": 45} for n, folder in enumerate(("one", "gone"))
    ]
    objects = [{"image_id": n, "category_id": n, "bbox": [n, 0, 5, 5]} for n in (0, 1)]
    document = {
        "images": images,
        "annotations": objects,
        "categories": [{"id": 0, "name": "Fire"}, {"id": 1, "name": "fire"}],
    }
    (tmp_path / "in/two/0.jpg").unlink()
    jobs.pack(tmp_path / "in", tmp_path / "set", task="detection", masks=put(tmp_path / "a.json", json.dumps(document)))
    assert boxes(tmp_path / "set") == {"one/0.jpg": [{"class_id": 0, "box": [0, 0, 5, 5]}]}


def test_a_devkit_gives_both_years(tmp_path):
    for year in ("2007", "2012"):
        put(task_sources.write("detection", tmp_path / "in" / year, [1, 2]) / "ImageSets/Main/trainval.txt", "1")
    jobs.pack(tmp_path / "in", tmp_path / "set", task="detection", split="trainval")
    assert boxes(tmp_path / "set").keys() == {"2007/JPEGImages/1.jpg", "2012/JPEGImages/1.jpg"}


def test_labels_in_an_unknown_format_do_not_pass_for_a_pool(tmp_path):
    put(tmp_path / "in/images/a.jpg", scene(0)[0])
    assert not jobs.pack(tmp_path / "in", tmp_path / "pool", task="detection")["labeled"]
    put(tmp_path / "in/labels/a.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.raises(UserError, match="no labels for detection"):
        jobs.pack(tmp_path / "in", tmp_path / "set", task="detection")


def test_255_beside_1_needs_a_word_on_what_changed(tmp_path):
    for folder in ("A", "B", "label"):
        put(tmp_path / f"in/{folder}/x.png", np.uint8([[0, 1, 255]]))
    with pytest.raises(UserError, match="--ignore 255"):
        jobs.pack(tmp_path / "in", tmp_path / "set", task="change")
    jobs.pack(tmp_path / "in", tmp_path / "set", task="change", ignore=255)
    assert stored_planes(tmp_path / "set")["A/x.png"].tolist() == [[0, 1, 255]]


def test_other_folders_beside_the_splits_are_no_classes(tmp_path):
    for name in ("seg_train/cat", "seg_test/dog", "pool/day1", "unlabeled/day2"):
        put(tmp_path / f"in/{name}/a.png", scene(0)[0])
    assert names(jobs.pack(tmp_path / "in", tmp_path / "set", task="classification", split="seg_train")) == [
        "cat",
        "dog",
    ]


def test_each_split_of_volumes_keeps_its_own_masks(tmp_path):
    for value, split in enumerate(("Tr", "Ts"), 1):
        put_nifti(tmp_path / f"in/images{split}/a_0000.nii", np.ones((4, 4, 1), np.int16))
        put_nifti(tmp_path / f"in/labels{split}/a.nii", np.full((4, 4, 1), value, np.uint8))
    jobs.pack(tmp_path / "in", tmp_path / "set", task="medical", split="train")
    assert [mask.max() for mask in stored_planes(tmp_path / "set").values()] == [1]


def test_an_upside_down_image_is_refused_where_other_labels_ignore_exif(tmp_path):
    for orientation in (3, 6):
        (exif := Image.Exif())[0x0112] = orientation
        put(tmp_path / f"in/{orientation}.png", encoded(np.zeros((45, 60), np.uint8), exif=exif))
        put(tmp_path / f"in/{orientation}.xml", voc_xml([("a", (10, 5, 40, 15))]))
        put(tmp_path / f"masks/{orientation}.png", np.eye(45, 60, dtype=np.uint8))
    for name, options in {"boxes": {"task": "detection"}, "pixels": {"masks": tmp_path / "masks"}}.items():
        with pytest.raises(UserError, match=r"1 labels were drawn on .* those of 3\.png probably"):
            jobs.pack(tmp_path / "in", tmp_path / name, **options)
    (exif := Image.Exif())[0x0112] = 3
    put(tmp_path / "masks/3.png", encoded(np.eye(45, 60, dtype=np.uint8), exif=exif))
    assert jobs.pack(tmp_path / "in", tmp_path / "pixels", masks=tmp_path / "masks")["images"] == 2
    put(tmp_path / "in/3.png", np.zeros((45, 60), np.uint8))
    assert jobs.pack(tmp_path / "in", tmp_path / "boxes", task="detection")["images"] == 2


def test_a_models_faint_boxes_are_not_packed_as_labels(tmp_path):
    put(tmp_path / "in/a.jpg", scene(0)[0])
    own = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}
    document = {"images": [{"id": 1, "file_name": "a.jpg", "width": 60, "height": 45}]}
    document |= {"categories": [{"id": 1, "name": "x"}], "annotations": [own | {"score": s} for s in (0, 0.1, 0.9)]}
    jobs.pack(tmp_path / "in", tmp_path / "set", masks=put(tmp_path / "a.json", json.dumps(document)), task="detection")
    assert len(boxes(tmp_path / "set")["a.jpg"]) == 2
