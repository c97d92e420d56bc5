"""Sources that could be misread without a word. Each is read rightly, refused, or pointed out."""

import json

import numpy as np
import pytest
from builders import encoded, put, scene, stored, stored_planes, write_scenes, write_tar
from labelmill import jobs
from labelmill.jobs import UserError
from labelmill.storage.images import decode_image
from labelmill.storage.sources.lists import parse_classes
from PIL import Image

IMAGE, IDS = scene(0)


def lay_out(root, files):
    for name, content in files.items():
        put(root / "in" / name, content)
    return root / "in"


@pytest.mark.parametrize(
    ("text", "names", "values"),
    [
        ("bare ground\ngrass", ["bare ground", "grass"], {}),
        ("red blood\nroad barrier", ["red blood", "road barrier"], {}),
        ("class_name\n#classes\na\nb", ["a", "b"], {}),
        ("names:\n  0: a\n  1: b", ["a", "b"], {0: 0, 1: 1}),
        ("obj 1\nbg 0", ["obj", "bg"], {1: 0, 0: 1}),
        ("type 0\ntype 1", ["type 0", "type 1"], {}),
        ("0 a\n1 b\n255 void", ["a", "b"], {0: 0, 1: 1, 255: 255}),
        ('sep=,\n"name","r","g","b"\n"a","1","2","3"\n"b","4","5","6"', ["a", "b"], {}),
    ],
)
def test_class_files(text, names, values):
    assert parse_classes(text, "file")[:2] == (names, values)


@pytest.mark.parametrize(
    "text",
    [
        '{\n"0": "a",\n"1": "b"\n}',
        "My report\na,1,2,3\nb,4,5,6",
        "a,1.0,2.0,3.0\nb,4.0,5.0,6.0",
        "a,1,2,3,x\nb,4,5,6,x",
    ],
)
def test_class_files_that_cannot_be_read(text):
    with pytest.raises(UserError, match="line 1: cannot read"):
        parse_classes(text, "file")


def coco_with_a_cat(root):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 60, "height": 45}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"image_id": "1", "category_id": 1, "segmentation": [[0, 0, 9, 0, 9, 9, 0, 9]]}],
    }
    return lay_out(root, {"a.jpg": IMAGE, "b.jpg": IMAGE, "annotations.json": json.dumps(document)})


def test_a_class_file_matches_coco_categories_by_name(tmp_path, capsys):
    source = coco_with_a_cat(tmp_path)
    jobs.pack(source, tmp_path / "set", classes=put(tmp_path / "c.txt", "background\ndog\ncat"))
    assert stored_planes(tmp_path / "set")["a.jpg"][2, 2] == 2
    assert "1 images are not in the annotations and are left out: b.jpg" in capsys.readouterr().err
    with pytest.raises(UserError, match="does not fit the source's own 3 classes"):
        jobs.pack(source, tmp_path / "other", classes=put(tmp_path / "c.txt", "cat\ndog"))
    assert jobs.pack(source, tmp_path / "pool", unlabeled=True)["images"] == 2


def test_no_image_is_left_out_unnoticed(tmp_path, capsys):
    files = {f"{kind}/{split}/a.png": IDS for kind in ("images", "masks") for split in ("train", "extra")}
    assert jobs.pack(lay_out(tmp_path / "a", files | {"more/b.jpg": IMAGE}), tmp_path / "a/set")["images"] == 2
    assert "left out: more/b.jpg" in capsys.readouterr().err
    source = lay_out(tmp_path / "b", {"x_leftImg8bit.png": IMAGE, "b.jpg": IMAGE, "c.heic": b"x"})
    (source / "d.jpg").symlink_to(tmp_path / "nowhere")
    result = jobs.pack(source, tmp_path / "b/set")
    assert (result["images"], [row["name"] for row in result["skipped_images"]]) == (2, ["d.jpg"])
    assert "c.heic" in capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        {"images/img_0.jpg": IMAGE, "masks/truth_0.png": IDS},
        {"photos/0.jpg": IMAGE, "masks/0.png": IDS},
        {"0.png": IMAGE, "0_mask.png": IDS},
        {"0.jpg": IMAGE, "0.mask.npy": b"x"},
    ],
)
def test_masks_are_not_packed_as_photographs(tmp_path, files):
    with pytest.raises(UserError, match="--unlabeled"):
        jobs.pack(lay_out(tmp_path, files), tmp_path / "set")


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([np.where(IDS, 255, 0), np.where(IDS, 255, 0), IDS > 0], "--map 255=1"),
        ([np.pad(np.where(IDS, 255, 0)[1:], ((1, 0), (0, 0)), constant_values=254)], "--map 255=1"),
        ([np.array([0, 128, 255])[IDS]], "would make 129 classes"),
        ([np.dstack([IDS * 0] * 3 + [IDS * 100])], "alpha channel"),
        ([encoded(IDS, "WEBP")], "is a WEBP"),
        ([encoded((IDS / 2).astype(np.float32), "TIFF")], "holds fractions"),
    ],
)
def test_masks_that_are_not_class_ids(tmp_path, masks, message):
    for number, mask in enumerate(masks):
        lay_out(
            tmp_path,
            {
                f"images/{number}.jpg": IMAGE,
                f"masks/{number}.png": mask if isinstance(mask, bytes) else mask.astype(np.uint8),
            },
        )
    with pytest.raises(UserError, match=message):
        jobs.pack(tmp_path / "in", tmp_path / "set")


def test_a_palette_colour_that_the_table_lacks_is_reported(tmp_path):
    mask = Image.fromarray((IDS > 0).astype(np.uint8))
    mask.putpalette([0, 0, 0, 0, 0, 255])
    source = lay_out(tmp_path, {"images/a.jpg": IMAGE, "masks/a.png": mask, "classes.txt": "bg #000000\ncar #ff0000"})
    with pytest.raises(UserError, match="the colour #0000ff"):
        jobs.pack(source, tmp_path / "set")


def test_masks_are_never_borrowed(tmp_path):
    source = lay_out(
        tmp_path,
        {"i/s.png": IDS, "i/s_L.png": IDS, "m/s_L.png": IDS, "images/train/b.jpg": IMAGE, "masks/val/b.png": IDS},
    )
    with pytest.raises(UserError, match=r"1 of 2 images have no mask.*: s\.png"):
        jobs.pack(source / "i", tmp_path / "set", masks=source / "m")
    with pytest.raises(UserError, match=r"there is no 's\.png' in .*/m"):
        jobs.pack(source / "i", tmp_path / "set", masks=source / "m", list=put(tmp_path / "l.txt", "s.png s.png"))
    with pytest.raises(UserError, match=r"there is no 'b\.png'"):
        jobs.pack(source, tmp_path / "set", list=put(tmp_path / "l.txt", "b.jpg b.png"))


def test_ade20k_given_as_two_folders_is_still_shifted(tmp_path):
    source = lay_out(tmp_path, {"a/ADE_val_00000001.jpg": IMAGE, "b/ADE_val_00000001.png": IDS})
    jobs.pack(source / "a", tmp_path / "set", masks=source / "b")
    assert np.array_equal(stored_planes(tmp_path / "set")["ADE_val_00000001.jpg"], IDS - np.uint8(1))


def test_twelve_bits_in_sixteen_are_not_black():
    assert np.asarray(decode_image(encoded(np.uint16([[0, 1600, 4095]]))))[0, :, 0].tolist() == [0, 100, 255]


def test_an_indexed_set_cannot_pretend_to_become_a_copy(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"0.jpg": encoded(IMAGE, "JPEG")})
    jobs.pack(tar, tmp_path / "set")
    with pytest.raises(UserError, match="pack into a new data set"):
        jobs.pack(tar, tmp_path / "set", copy=True)
    with pytest.raises(UserError, match="pack into a new data set"):
        jobs.pack(tar.rename(tmp_path / "b.tar"), tmp_path / "set")


def test_an_export_never_replaces_a_photograph_or_leaves_a_misnamed_mask(run, tmp_path):
    photos = lay_out(tmp_path, {"İzmir.png": IMAGE})
    jobs.label(run, photos, tmp_path / "labels")
    with pytest.raises(UserError, match="never overwritten"):
        jobs.export(tmp_path / "labels", photos)
    assert stored(tmp_path / "labels", "image")["İzmir.png"] == encoded(IMAGE)

    jobs.export(tmp_path / "labels", tmp_path / "out")
    jobs.label(run, lay_out(tmp_path, {"İzmir.jpg": IMAGE}), tmp_path / "labels")
    with pytest.raises(UserError, match="several images now share that name"):
        jobs.export(tmp_path / "labels", tmp_path / "out")


@pytest.mark.parametrize("share", [-1, 10, float("nan")])
def test_max_bad_is_a_share(tmp_path, share):
    write_scenes(tmp_path, 1)
    with pytest.raises(UserError, match="is not a share"):
        jobs.pack(tmp_path / "pictures", tmp_path / "set", max_bad=share)


def test_a_quote_inside_a_class_name_stays():
    assert parse_classes('"0","12"" pipe"\n"1","valve"', "file").names == ['12" pipe', "valve"]


def test_masks_without_an_image_are_named(tmp_path, capsys):
    options = write_scenes(tmp_path, 3)
    (tmp_path / "pictures/001.jpg").unlink()
    assert jobs.pack(tmp_path / "pictures", tmp_path / "set", **options)["images"] == 2
    assert "1 masks belong to no image and are left out: 001.png" in capsys.readouterr().err


def test_a_list_of_the_masks_names_finds_their_images_unless_two_fit(tmp_path):
    source = lay_out(tmp_path, {"i/a.jpg": IMAGE, "i/b.jpg": IMAGE, "m/a.png": IDS})
    options = {"masks": source / "m", "list": put(tmp_path / "l.txt", "a.png")}
    assert jobs.pack(source / "i", tmp_path / "set", **options)["images"] == 1
    put(source / "i/a.bmp", IMAGE)
    with pytest.raises(UserError, match=r"'a' could be a\.(bmp|jpg) or"):
        jobs.pack(source / "i", tmp_path / "other", **options)
