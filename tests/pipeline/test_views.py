import numpy as np
import pytest
import torch
from builders import COLOURS, encoded, scene
from labelmill.pipeline.colours import recolour
from labelmill.pipeline.segmentation.views import cutmix, draw_box, weak_view
from labelmill.storage.index import Sample
from PIL import Image


@pytest.mark.parametrize("seed", range(12))
def test_weak_view_equals_resizing_everything_first(seed):
    image, mask = scene(seed, (97, 61))
    view = weak_view(Sample(None, {"image": encoded(image), "mask": encoded(mask)}), 70, np.random.default_rng(seed))

    rng = np.random.default_rng(seed)
    width = int(rng.integers(48, 195))
    height = int(61 * width / 97 + 0.5)
    left, top = (int(rng.integers(max(0, side - 70) + 1)) for side in (width, height))
    step = -1 if rng.random() < 0.5 else 1

    def plainly(pixels, resampling, fill):
        canvas = Image.new(Image.fromarray(pixels).mode, (max(70, width), max(70, height)), fill)
        canvas.paste(Image.fromarray(pixels).resize((width, height), resampling))
        return np.asarray(canvas)[top : top + 70, left : left + 70][:, ::step].astype(int)

    assert np.abs(view["image"] - plainly(image, Image.Resampling.BILINEAR, 0)).max() <= 1
    assert (view["mask"] == plainly(mask, Image.Resampling.NEAREST, 255)).mean() > 0.99


def test_no_resize_invents_a_class_and_masks_stay_on_their_pixels():
    image, mask = scene(1)
    sample = Sample(None, {"image": encoded(image), "mask": encoded(mask * 100)})
    for seed in range(30):
        view = weak_view(sample, 56, np.random.default_rng(seed))
        assert view["image"].dtype == np.uint8
        assert set(np.unique(view["mask"])) <= {0, 100, 200, 255}
        inside = view["mask"] != 255
        nearest_colour = np.abs(view["image"][:, :, None] - COLOURS).sum(-1).argmin(-1)
        assert (nearest_colour * 100 == view["mask"])[inside].mean() > 0.93
        assert not view["image"][~inside].any()


def test_cutmix_boxes_fit_and_come_half_of_the_time():
    boxes = [draw_box(100, np.random.default_rng(seed)) for seed in range(2000)]
    areas = [(rows.stop - rows.start) * (columns.stop - columns.start) for rows, columns in filter(None, boxes)]
    assert len(areas) == pytest.approx(1000, abs=70)
    assert all(side.stop <= 100 for box in filter(None, boxes) for side in box)
    assert 160 < min(areas) < 300
    assert 3700 < max(areas) <= 4000


def test_cutmix_pastes_from_the_unmixed_partner_in_the_group():
    maps = torch.arange(4).view(4, 1, 1).expand(4, 2, 2)
    mixed = cutmix(maps, [(slice(0, 1), slice(0, 2))] * 3 + [None], group=2)
    assert mixed[:, 0, 0].tolist() == [1, 0, 3, 3]
    assert mixed[:, 1, 0].tolist() == [0, 1, 2, 3]


def test_strong_colours_stay_in_range_and_are_grey_a_fifth_of_the_time():
    image = torch.from_numpy(scene(0)[0]).permute(2, 0, 1)
    strong = [recolour(image, np.random.default_rng(seed)) for seed in range(300)]
    assert all(view.min() >= 0 and view.max() <= 255.01 for view in strong)
    assert sum(torch.allclose(view[0], view[1], atol=0.01) for view in strong) == pytest.approx(60, abs=20)
    assert sum(torch.allclose(view, image.float(), atol=0.01) for view in strong) == pytest.approx(28, abs=14)


@pytest.mark.parametrize("rescale", [1, 2, 4])
def test_decoding_a_png_only_as_far_as_the_crop_changes_nothing(rescale):
    pixels = np.random.default_rng(0).integers(256, size=(150, 70, 3), dtype=np.uint8)
    for seed in range(30):
        png, bmp = (
            weak_view(Sample(None, {"image": encoded(pixels, form)}), 28, np.random.default_rng(seed), rescale)
            for form in ("PNG", "BMP")
        )
        assert np.array_equal(png["image"], bmp["image"])
