import subprocess
import sys

import numpy as np
import pytest
from builders import TINY, as_flags, command, put, scene, stored_planes
from labelmill import jobs
from PIL import Image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux reports it")


def peak_megabytes(*arguments):
    script = (
        "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", script, *command(*arguments)]).split()[-1]) / 1024


def test_a_large_image_validates_within_the_training_peak(tmp_path):
    image, mask = scene(0, (3000, 1500))
    put(tmp_path / "pictures/large.jpg", image)
    put(tmp_path / "truth/large.png", mask)
    classes = put(tmp_path / "names.txt", "\n".join(f"c{n}" for n in range(81)))
    jobs.pack(tmp_path / "pictures", tmp_path / "set", masks=tmp_path / "truth", classes=classes)
    settings = as_flags(TINY | {"crop": 518, "batch": 2})
    training = peak_megabytes("train", "--labeled", tmp_path / "set", "--out", tmp_path / "run", "--steps=2", *settings)
    assert peak_megabytes("eval", tmp_path / "run", tmp_path / "set") < training


@pytest.mark.slow
def test_a_hundred_megapixels_are_labelled_by_tiles(sets, tmp_path):
    jobs.train(labeled=sets.labeled, out=tmp_path / "run", steps=1, settings=TINY | {"crop": 518})
    Image.fromarray(scene(0)[0]).resize((10_000, 10_000)).save(tmp_path / "huge.jpg")
    assert peak_megabytes("label", tmp_path / "run", tmp_path / "huge.jpg", tmp_path / "labels") < 2500
    mask = stored_planes(tmp_path / "labels")["huge.jpg"]
    assert (mask.shape, np.isin(mask, (0, 1, 2)).all()) == ((10_000, 10_000), True)
