import subprocess
import sys

import numpy as np
import pytest
from builders import PLAIN, TINY, as_flags, command, put, scene, stored_planes
from labelmill import jobs
from PIL import Image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux reports it")


def peak_megabytes(*arguments):
    script = (
        "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", script, *command(*arguments)]).split()[-1]) / 1024


def training_and_validation_peaks(folder, settings):
    """Of a 3000x1500 image with 81 classes, at crop 518. A run also predicts on its labelled set, so that is small."""
    classes = put(folder / "names.txt", "\n".join(f"c{n}" for n in range(81)))
    for name, size in {"small": (518, 518), "large": (3000, 1500)}.items():
        image, mask = scene(0, size)
        pictures, truth = put(folder / f"{name}-pictures/a.jpg", image), put(folder / f"{name}-truth/a.png", mask)
        jobs.pack(pictures.parent, folder / name, masks=truth.parent, classes=classes)
    flags = as_flags(settings | PLAIN | {"crop": 518, "batch": 2})
    training = peak_megabytes("train", "--labeled", folder / "small", "--out", folder / "run", "--steps=2", *flags)
    return training, peak_megabytes("eval", folder / "run", folder / "large")


def test_a_large_image_validates_within_the_training_peak(tmp_path, pretrained):
    training, validation = training_and_validation_peaks(tmp_path, {"encoder": "dinov2-small"})
    assert validation < training


def test_a_large_images_logits_never_exist_at_once(tmp_path):
    """The tiny network trains in next to no memory, so its peak stands for the process alone."""
    training, validation = training_and_validation_peaks(tmp_path, TINY)
    assert validation - training < 81 * 3000 * 1500 * 4 / 2**20 / 3


@pytest.mark.slow
def test_a_hundred_megapixels_are_labelled_by_tiles(sets, tmp_path):
    jobs.train(labeled=sets.labeled, out=tmp_path / "run", steps=1, settings=TINY | {"crop": 518})
    Image.fromarray(scene(0)[0]).resize((10_000, 10_000)).save(tmp_path / "huge.jpg")
    assert peak_megabytes("label", tmp_path / "run", tmp_path / "huge.jpg", tmp_path / "labels") < 2500
    mask = stored_planes(tmp_path / "labels")["huge.jpg"]
    assert (mask.shape, np.isin(mask, (0, 1, 2)).all()) == ((10_000, 10_000), True)
