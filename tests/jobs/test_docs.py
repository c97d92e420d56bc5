"""The manual's commands and examples run, and its table of settings is the config type's."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pyarrow.parquet as pq
import pytest
import task_sources
from builders import TINY, put, scene, write_scenes
from labelmill import jobs
from labelmill.jobs.cli import app
from labelmill.pipeline import methods
from labelmill.pipeline.config import Config
from typer.testing import CliRunner

ROOT = Path(__file__).parents[2]
GENERAL = [
    "README.md",
    *(f"docs/{page}.md" for page in ("training", "methods", "recipes", "analysis", "labelling")),
]
SOURCES = {
    "detection": ("cells/train", "cells/val"),
    "change": ("levir/train", "levir/val", "new-pairs"),
    "medical": ("scans", "scans", "new-scans"),
    "classification": ("animals/train", "animals/test"),
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(*pages):
    lines = (line for page in pages for block in blocks(page, "sh") for line in block.splitlines())
    return [line for line in lines if line.startswith(("labelmill", "(cd "))]


def run(line):
    if line.startswith("(cd "):
        subprocess.run(line, shell=True, check=True)
        return
    smaller = {"dinov2-base": "tiny-untrained", "resnet50": "unet --set crop=32", "1000,4000,16000": "1,2,3 --seeds 1"}
    for large, small in (smaller | {"--steps 4000 --set crop=518": ""}).items():
        line = line.replace(large, small)
    done = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
    assert done.exit_code == 0, (line, done.stderr)


@pytest.fixture
def own_folders(tmp_path, monkeypatch):
    for first, (images, masks) in enumerate(
        [("photos", "photo-masks"), ("held-out", "held-out-masks"), ("unlabeled-photos", "x")]
    ):
        classes = write_scenes(tmp_path / "made", 3, 10 * first)["classes"]
        (tmp_path / "made/pictures").rename(tmp_path / images)
        (tmp_path / "made/truth").rename(tmp_path / masks)
    shutil.copy(classes, tmp_path / "classes.txt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "labelmill.jobs.settings.read_recipe", lambda recipe: TINY | {"crop": 56, "steps": 3, "rois": 8}
    )
    return tmp_path


def test_every_page_with_commands_is_run_by_a_test():
    pages = {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md") if commands(page)}
    assert pages == {*GENERAL, "docs/quickstart.md", *(f"docs/tasks/{task}.md" for task in SOURCES)} - {"README.md"}


def test_the_manual_and_the_python_examples_run(own_folders):
    for line in commands(*GENERAL):
        run(line)
    for page in ("docs/labelling.md", "docs/configuration.md"):
        exec("\n".join(blocks(page, "python")), {})
    assert len(list((own_folders / "masks").iterdir())) == 3
    assert (own_folders / "overlay.jpg").exists()


def test_the_quick_start_runs_and_adds_the_corrected_drafts(own_folders):
    (own_folders / "unlabeled-photos/day 2").mkdir()
    shutil.move(min(own_folders.glob("unlabeled-photos/*.*")), "unlabeled-photos/day 2")
    for line in commands("docs/quickstart.md"):
        run(line)
    assert [jobs.inspect(name)["images"] for name in ("data/labeled", "labels-2")] == [6, 3]


@pytest.mark.parametrize("task", SOURCES)
def test_each_tasks_page_runs(task, own_folders):
    for folder, numbers in zip(SOURCES[task], (range(1, 4), range(4, 7), range(7, 10)), strict=False):
        task_sources.write(task, own_folders / folder, numbers)
    put(own_folders / "labeled-cases.txt", "case_1\ncase_2"), put(own_folders / "held-out-cases.txt", "case_4")
    for line in ["labelmill pack unlabeled-photos data/pool", *commands(f"docs/tasks/{task}.md")]:
        run(line)
    assert (own_folders / shlex.split(line)[3]).exists()


def test_the_ways_to_pack_ones_own_images_run(own_folders):
    for number, split in enumerate(("train", "val")):
        for part, pixels in zip(("images", "masks"), scene(number), strict=True):
            put(own_folders / f"splits/{split}/{part}/{number}.png", pixels)
    shutil.copytree("splits/train", "root")
    put(own_folders / "labeled.txt", "images/0.png masks/0.png"), put(own_folders / "unlabeled.txt", "images/0.png")
    lines = re.findall(r"\| `(labelmill pack .*)` \|", (ROOT / "docs/data.md").read_text())
    for number, line in enumerate(lines):
        run(re.sub(" (set|pool)\\b", f" {number}", line.replace("root", "splits") if "--split" in line else line))
    assert len(list(own_folders.glob("*/manifest.json"))) == len(lines) == 6


def test_the_example_of_a_new_method_trains(sets, tmp_path, monkeypatch):
    file, line = blocks("docs/architecture.md", "python")
    module = ModuleType("labelmill.pipeline.methods.three_views")
    module.__package__ = "labelmill.pipeline.methods"
    exec(file, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(methods.METHODS, *eval(f"{{{line}}}", vars(methods)).popitem())
    jobs.train(**sets.inputs, out=tmp_path / "run", steps=2, settings=TINY | {"method": "three-views", "threshold": 0})
    assert pq.read_table(tmp_path / "run/metrics/train")["loss_strong_3"][-1].as_py() > 0


def test_the_table_of_settings_is_current():
    rows = ["| Key | Default | Commands | Meaning |", "|---|---|---|---|"]
    for name, field in Config.model_fields.items():
        default = "auto" if field.default is None else str(field.default).lower().strip("[]")
        commands = ", ".join(Config.traits(name)["commands"]) + " (execution)" * Config.traits(name)["execution"]
        rows.append(f"| `{name}` | `{default}` | {commands} | {field.description} |")
    page = ROOT / "docs/configuration.md"
    current = re.sub(r"(?s)(?<=<!-- settings -->\n).*(?=<!-- end -->)", "\n".join(rows) + "\n", page.read_text())
    if os.environ.get("LABELMILL_RECORD"):
        page.write_text(current)
    assert page.read_text() == current
