"""What an earlier Labelmill stored still opens whole. The files in `tests/fixtures` are never made again."""

import json
import shutil
from pathlib import Path

import pytest
from builders import stored_planes
from labelmill import jobs

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=sorted(folder.name for folder in FIXTURES.iterdir()))
def root(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "copy")


def test_every_tasks_data_set_is_whole_and_exports(root):
    for name, expected in json.loads((root / "expected.json").read_text())["data sets"].items():
        summary = jobs.inspect(root / name, verify=True)
        assert {key: summary[key] for key in expected} == expected
        assert jobs.export(root / name, root / f"{name}-out")["images"] == expected["images"]


def test_the_run_repeats_its_score_and_continues(root):
    expected, record = (json.loads((root / name).read_text()) for name in ("expected.json", "run/run.json"))
    assert jobs.inspect(root / "run", verify=True)["miou"] == expected["miou"]
    scores = jobs.eval(root / "run", root / "segmentation", settings={"precision": "fp32"})
    assert scores["miou"] == pytest.approx(expected["miou"], abs=0.05)
    inputs = {"labeled": root / "segmentation", "unlabeled": root / "pool", "val": root / "segmentation"}
    result = jobs.train(
        **inputs, out=root / "run", settings={k: x for k, x in record["config"].items() if x is not None}
    )
    assert (result["resumed_from"], result["steps"]) == (expected["steps"], record["config"]["steps"])


def test_the_labels_follow_their_pool_and_serve_every_command(root):
    expected, masks = json.loads((root / "expected.json").read_text()), stored_planes(root / "labels")
    assert jobs.stats(root / "labels")["confidence_percent"] == pytest.approx(expected["confidence_percent"])
    assert jobs.label(root / "run", root / "pool", root / "labels")["resumed_from"] == len(masks)
    assert jobs.inspect(root / "labels", verify=True)["complete"]
    assert jobs.select(root / "labels", root / "best", count=2, keep_leaks=True)["images"] == 2
    assert jobs.export(root / "labels", root / "out", format="overlay")["images"] == len(masks)
    assert jobs.report(root / "labels")["findings"]
