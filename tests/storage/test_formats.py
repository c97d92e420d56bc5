"""Public data sets as downloaded. Expected ids come from pycocotools and OpenCV, or are written out here."""

import json
import shutil

import cv2
import numpy as np
import pytest
from builders import put, scene, stored, stored_planes
from labelmill import jobs
from labelmill.jobs import UserError
from PIL import Image
from pycocotools.coco import COCO

TRAIN_IDS = dict(zip([7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33], range(19), strict=True))


def packed(source, out, **options):
    result = jobs.pack(source, out, **options)
    return result, [row["class"] for row in result["classes"]], stored_planes(out) if result["labeled"] else None


def grey(path):
    return cv2.imread(path, cv2.IMREAD_UNCHANGED)


@pytest.fixture
def cityscapes(tmp_path):
    raw = np.tile(np.arange(34, dtype=np.uint8), (20, 2))
    for number, split in enumerate(("train", "val", "test", "train_extra")):
        stem = f"{split}/ulm/ulm_00000{number}_000019"
        put(tmp_path / f"city/leftImg8bit/{stem}_leftImg8bit.png", scene(number, (68, 20))[0])
        for kind in ("labelIds", "instanceIds", "color") if split != "train_extra" else ():
            put(tmp_path / f"city/gtFine/{stem}_gtFine_{kind}.png", raw if kind == "labelIds" else raw * 0)
    return tmp_path / "city", np.vectorize(lambda value: TRAIN_IDS.get(value, 255))(raw)


def test_cityscapes(cityscapes, tmp_path):
    root, expected = cityscapes
    with pytest.raises(UserError, match="has the splits test, train, train_extra, val"):
        jobs.pack(root, tmp_path / "set")
    _, names, masks = packed(root, tmp_path / "set", split="train")
    assert (len(names), names[0], names[-1]) == (19, "road", "bicycle")
    assert np.array_equal(masks["leftImg8bit/train/ulm/ulm_000000_000019_leftImg8bit.png"], expected)
    for split in ("train_extra", "test"):
        result = jobs.pack(root, tmp_path / split, split=split)
        assert (result["images"], result["labeled"]) == (1, False)


def test_cityscapes_zips_with_a_unimatch_list(cityscapes, tmp_path):
    root, expected = cityscapes
    for name in ("leftImg8bit", "gtFine"):
        shutil.make_archive(tmp_path / f"zips/{name}_trainvaltest", "zip", root, name)
    image, mask = (
        "leftImg8bit/val/ulm/ulm_000001_000019_leftImg8bit.png",
        "gtFine/val/ulm/ulm_000001_000019_gtFine_labelTrainIds.png",
    )
    listed = put(tmp_path / "val.txt", f"{image} {mask}")
    assert np.array_equal(packed(tmp_path / "zips", tmp_path / "a", list=listed)[2][image], expected)
    put(root / mask, expected.astype(np.uint8))
    assert np.array_equal(packed(root, tmp_path / "b", list=listed)[2][image], expected)


def coco_folder(folder, annotations):
    put(folder / "train2017/a.jpg", np.zeros((10, 12, 3), np.uint8))
    put(folder / "unlabeled2017/b.jpg", scene(0)[0])
    document = {
        "images": [{"id": 5, "file_name": "a.jpg", "width": 12, "height": 10}],
        "categories": [{"id": 90, "name": "small"}, {"id": 1, "name": "crowd"}, {"id": 3, "name": "large"}],
        "annotations": [{"image_id": 5} | annotation for annotation in annotations],
    }
    return put(folder / "annotations/instances_train2017.json", "\ufeff" + json.dumps(document))


def test_coco_crowds_lie_beneath_and_small_things_on_top(tmp_path):
    coco_folder(
        tmp_path / "coco",
        [
            {"category_id": 90, "segmentation": [[2, 2, 4, 2, 4, 4, 2, 4], [1, 1, 2, 2]]},
            {"category_id": 3, "segmentation": [[0, 0, 8, 0, 8, 8, 0, 8]]},
            {"category_id": 1, "iscrowd": 1, "segmentation": {"size": [10, 12], "counts": [70, 30, 20]}},
        ],
    )
    _, names, masks = packed(tmp_path / "coco", tmp_path / "set", split="train")
    expected = np.zeros((10, 12))
    expected[:, 7:10], expected[:8, :8], expected[2:4, 2:4] = 1, 2, 3
    assert names == ["background", "crowd", "large", "small"]
    assert np.array_equal(masks["train2017/a.jpg"], expected)
    jobs.pack(tmp_path / "coco", tmp_path / "pool", split="unlabeled2017")
    assert list(stored(tmp_path / "pool", "image")) == ["unlabeled2017/b.jpg"]


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({"category_id": 3, "bbox": [0, 0, 1, 1]}, "a box and no segmentation"),
        ({"category_id": 4, "segmentation": [[0, 0, 8, 0, 8, 8]]}, "category 4 is not defined"),
        ({"category_id": 3, "segmentation": [[0, 0, 8e9, 0, 8, 8]]}, "far outside"),
        ({"category_id": 3, "segmentation": {"size": [10, 12], "counts": [70, 9000]}}, "not of the image's size"),
        ({"category_id": 3, "segmentation": "text"}, "malformed"),
        ({"category_id": "car"}, "not COCO annotations"),
    ],
)
def test_bad_coco_annotations(tmp_path, annotation, message):
    coco_folder(tmp_path / "coco", [annotation])
    with pytest.raises(UserError, match=message):
        jobs.pack(tmp_path / "coco", tmp_path / "set", split="train")


def test_deeply_nested_json_is_refused(tmp_path):
    coco_folder(tmp_path / "coco", []).write_text('{"info":' + "[" * 1_000_000)
    with pytest.raises(UserError, match="not COCO annotations"):
        jobs.pack(tmp_path / "coco", tmp_path / "set", split="train")


@pytest.mark.parametrize("split", ["train", "val"])
def test_real_coco(real_data, tmp_path, split):
    _, names, masks = packed(real_data / "coco", tmp_path / "set", split=split)
    coco = COCO(real_data / f"coco/annotations/instances_{split}2017.json")
    class_of = {category: number for number, category in enumerate(sorted(coco.cats), 1)}
    assert (len(names), names[1], names[80], len(masks)) == (81, "person", "toothbrush", len(coco.imgs))
    for image in coco.imgs.values():
        expected = np.zeros((image["height"], image["width"]), np.uint8)
        for a in sorted(coco.imgToAnns[image["id"]], key=lambda a: (-a["iscrowd"], -int(coco.annToMask(a).sum()))):
            expected[coco.annToMask(a) == 1] = class_of[a["category_id"]]
        assert np.array_equal(masks[f"{split}2017/{image['file_name']}"], expected)


def test_real_coco_from_zips_a_unimatch_list_or_one_json(real_data, tmp_path):
    root = real_data / "coco"
    expected = packed(root, tmp_path / "folder", split="val2017")[2]
    for name in ("val2017", "annotations"):
        shutil.make_archive(tmp_path / "zips" / name, "zip", root, name)
    listed = put(tmp_path / "val.txt", "\n".join(f"{name} masks/{name[8:-4]}.png" for name in expected))
    for number, (source, options) in enumerate(
        [
            (tmp_path / "zips", {}),
            (root, {"list": listed}),
            (root / "val2017", {"masks": root / "annotations/instances_val2017.json"}),
            (tmp_path / "zips/val2017.zip", {"masks": tmp_path / "zips/annotations.zip"}),
        ]
    ):
        _, names, masks = packed(source, tmp_path / str(number), **options)
        assert (len(names), len(masks)) == (81, 16)
        assert all(np.array_equal(mask, expected[f"val2017/{name[-16:]}"]) for name, mask in masks.items())


def test_real_coco_panoptic(real_data, tmp_path):
    root = real_data / "coco-panoptic"
    _, names, masks = packed(root, tmp_path / "set")
    document = json.loads((root / "panoptic_examples.json").read_text())
    name_of = {category["id"]: category["name"] for category in document["categories"]}
    assert (len(names), len(masks)) == (133, 2)
    for annotation in document["annotations"]:
        blue, green, red = grey(root / "panoptic_examples" / annotation["file_name"]).astype(int).transpose(2, 0, 1)
        expected = np.full(red.shape, 255)
        for segment in annotation["segments_info"]:
            expected[red + 256 * green + 65536 * blue == segment["id"]] = names.index(name_of[segment["category_id"]])
        assert np.array_equal(masks[f"input_images/{annotation['file_name'][:-4]}.jpg"], expected)


def test_real_ade20k_is_shifted_once(real_data, tmp_path):
    _, names, masks = packed(real_data / "ade20k", tmp_path / "set", split="val")
    assert (len(set(names)), names[:2], len(masks)) == (150, ["wall", "building"], 3)
    for name, mask in masks.items():
        mask_name = name.replace("images", "annotations").replace(".jpg", ".png")
        assert np.array_equal(mask, grey(real_data / "ade20k" / mask_name) - np.uint8(1))
        put(tmp_path / "converted" / name, (real_data / "ade20k" / name).read_bytes())
        put(tmp_path / "converted" / mask_name, mask)
    lines = [f"images/validation/{name[-20:]} annotations/validation/{name[-20:-4]}.png" for name in masks]
    for number, source in enumerate((real_data / "ade20k", tmp_path / "converted")):
        again = packed(source, tmp_path / str(number), list=put(tmp_path / "val.txt", "\n".join(lines)))[2]
        assert all(np.array_equal(again[name], masks[name]) for name in masks)


@pytest.mark.parametrize(
    ("name", "options", "count"), [("voc", {}, 8), ("voc-small", {}, 476), ("voc", {"tar": True}, 8)]
)
def test_real_voc(real_data, tmp_path, name, options, count):
    source = shutil.make_archive(tmp_path / "voc", "tar", real_data / name) if options else real_data / name
    result, names, masks = packed(source, tmp_path / "set")
    assert (len(names), names[15], len(masks), result["images_lie_in"]) == (21, "person", count, [])
    for image, mask in masks.items():
        path = (
            real_data
            / name
            / image.replace("JPEGImages", "SegmentationClass").replace("images", "masks").replace(".jpg", ".png")
        )
        palette = np.uint8(Image.open(path).getpalette()).reshape(-1, 3)
        assert np.array_equal(palette[mask], cv2.imread(path, cv2.IMREAD_COLOR_RGB))


def test_real_camvid(real_data, tmp_path):
    root = real_data / "camvid"
    with pytest.raises(UserError, match="--ignore 11"):
        jobs.pack(root, tmp_path / "set", split="val")
    _, names, masks = packed(root, tmp_path / "set", split="val", ignore=11)
    assert (len(names), len(masks)) == (11, 101)
    for name, mask in masks.items():
        raw = grey(root / name.replace("images", "masks").replace(".jpg", ".png"))
        assert np.array_equal(mask, np.where(raw == 11, 255, raw))
    assert jobs.pack(root, tmp_path / "few", list=root / "splits/1_16/labeled.txt", ignore=11)["images"] == 23
