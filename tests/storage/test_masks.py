import numpy as np
import pytest
from builders import encoded, put, scene, stored_planes
from labelmill import jobs
from labelmill.jobs import UserError
from PIL import Image

IMAGE, IDS = scene(0)
COLOURS = np.uint8([[0, 0, 0], [200, 30, 30], [10, 20, 250]])
TABLE = "ground 0 0 0\nbox #c81e1e\nbar,10,20,250\n"


def pack(folder, mask, classes="ground\nbox\nbar", image=IMAGE, **options):
    put(folder / "pictures/a.jpg", image)
    put(folder / "truth/a.png", mask)
    classes = classes and put(folder / "names.txt", classes)
    result = jobs.pack(folder / "pictures", folder / "set", masks=folder / "truth", classes=classes, **options)
    return stored_planes(folder / "set")["a.jpg"], [row["class"] for row in result["classes"]]


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colours.tobytes())
    return image


@pytest.mark.parametrize("classes", [TABLE, "ground\nbox\nbar"])
@pytest.mark.parametrize(
    "mask",
    [IDS, IDS.astype(np.uint16), paletted(IDS, COLOURS), np.dstack([IDS] * 3), np.dstack([IDS, IDS * 0 + 255])],
    ids=["grey", "16-bit", "palette", "grey as RGB", "grey with alpha"],
)
def test_index_masks(tmp_path, mask, classes):
    assert np.array_equal(pack(tmp_path, mask, classes)[0], IDS)


@pytest.mark.parametrize(
    "mask",
    [COLOURS[IDS], Image.fromarray(COLOURS[IDS]).convert("RGBA"), paletted(2 - IDS, COLOURS[::-1])],
    ids=["RGB", "RGBA", "renumbered palette"],
)
def test_colour_masks(tmp_path, mask):
    ids, names = pack(tmp_path, mask, TABLE)
    assert np.array_equal(ids, IDS)
    assert names == ["ground", "box", "bar"]


def test_unmapped_colours_are_reported_and_can_be_mapped(tmp_path):
    mask = COLOURS[IDS]
    mask[0, 0] = (1, 2, 3)
    with pytest.raises(UserError, match=r"a\.png holds the colour #010203"):
        pack(tmp_path, mask, TABLE)
    assert pack(tmp_path, mask, TABLE, map=["#010203=ignore"])[0][0, 0] == 255


@pytest.mark.parametrize("classes", ["back\nthing", None])
def test_0_and_255_are_never_all_ignored(tmp_path, classes):
    mask = (IDS > 0).astype(np.uint8) * 255
    with pytest.raises(UserError, match="--map 255=1"):
        pack(tmp_path, mask, classes)
    assert np.array_equal(pack(tmp_path, mask, classes, map={255: 1})[0], IDS > 0)


def test_one_bit_masks(tmp_path):
    ids, names = pack(tmp_path, Image.fromarray(IDS > 0), None)
    assert np.array_equal(ids, IDS > 0)
    assert names == ["class_0", "class_1"]


@pytest.mark.parametrize("value", [3, 254, 300])
def test_a_stray_value_names_the_file_and_leaves_no_claim(tmp_path, value):
    mask = IDS.astype(np.uint16 if value > 255 else np.uint8)
    mask[0, 0] = value
    with pytest.raises(UserError, match=rf"truth/a\.png holds the value {value}, .* --ignore {value}"):
        pack(tmp_path, mask)
    assert not [path for path in (tmp_path / "set").rglob("*") if path.is_file()]
    assert pack(tmp_path, mask, ignore=value)[0][0, 0] == 255


def test_merged_ignored_and_numbered_classes(tmp_path):
    merged, _ = pack(tmp_path / "a", IDS, "ground\nthing", map=["2=thing"], ignore=0)
    assert np.array_equal(merged, np.where(IDS == 0, 255, 1))
    numbered, names = pack(tmp_path / "b", IDS * 10 + 1, "1 ground\n11 box\n21 bar")
    assert np.array_equal(numbered, IDS)
    assert names == ["ground", "box", "bar"]
    with pytest.raises(UserError, match="holds the value 0"):
        pack(tmp_path / "c", IDS, "1 ground\n2 box\n3 bar")


def test_a_size_mismatch_names_both_files(tmp_path):
    with pytest.raises(UserError, match=r"truth/a\.png is 60x44, and its image .*pictures/a\.jpg is 60x45"):
        pack(tmp_path, IDS[1:])


def test_jpeg_masks_are_refused(tmp_path):
    with pytest.raises(UserError, match="is a JPEG"):
        pack(tmp_path, encoded(IDS, "JPEG"))


@pytest.mark.parametrize("drawn_on", ["upright", "stored", "stored, with the tag"])
def test_masks_stay_aligned_under_exif_rotation(tmp_path, drawn_on):
    exif = Image.Exif()
    exif[274] = 6
    image = encoded(np.rot90(IMAGE), "JPEG", exif=exif)
    mask = encoded(IDS if drawn_on == "upright" else np.rot90(IDS), **({"exif": exif} if "tag" in drawn_on else {}))
    assert np.array_equal(pack(tmp_path, mask, image=image)[0], IDS)


def test_an_image_without_a_mask_is_never_dropped_silently(tmp_path):
    put(tmp_path / "pictures/lonely.jpg", IMAGE)
    with pytest.raises(UserError, match=r"1 of 2 images have no mask.*lonely\.jpg"):
        pack(tmp_path, IDS)
