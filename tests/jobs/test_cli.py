import json
import subprocess
import sys
from pathlib import Path

import pytest
from builders import TINY, as_flags, put, run_cli, scene, write_scenes
from labelmill.jobs import UserError
from labelmill.jobs.cli import app
from labelmill.jobs.settings import RECIPES, read_recipe, read_settings
from labelmill.pipeline.config import Config
from labelmill.pipeline.default_recipe import Data
from labelmill.pipeline.fitting import fitted
from typer.testing import CliRunner


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_version_and_the_short_option_for_help():
    assert call("--version").stdout.startswith("labelmill 0.")
    assert "--masks" in call("pack", "-h").stdout


def test_own_folders_to_exported_masks(tmp_path, monkeypatch):
    write_scenes(tmp_path, 5)
    monkeypatch.chdir(tmp_path)
    for arguments, expected in [
        (["pack", "pictures", "set", "--masks", "truth", "--classes", "names.txt"], {"images": 5, "skipped": 0}),
        (["pack", "pictures", "pool"], {"images": 5, "labeled": False}),
        (["inspect", "set", "--verify"], {"verified": True}),
        (["train", "--labeled=set", "--unlabeled=pool", "--out=run", "--steps=2", *as_flags(TINY)], {"steps": 2}),
        (["eval", "run", "set"], {"images": 5}),
        (["label", "run", "pool", "labels"], {"images": 5}),
        (["stats", "labels", "--threshold", "0.5"], {"threshold": 0.5}),
        (["export", "labels", "out", "--format", "png"], {"images": 5}),
    ]:
        assert json.loads(call(*arguments, "--json").stdout).items() >= expected.items()
        again = call(*arguments)
        assert (again.exit_code, "images" in again.stdout) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pack nowhere out", "nowhere does not exist"),
        ("pack pipe:cat out", "commands are never run"),
        ("pack s3://key:secret@bucket/x out", "holds a password"),
        ("pack . s3:/bucket/x", "lacks a slash or its bucket"),
        ("pack . s3:///x", "lacks a slash or its bucket"),
        ("pack photos/*.jpg out", "without a wildcard"),
        ("demo --out runtime_resources/working_dir_files/_ray_pkg_1/out", "which Ray deletes"),
        ("train --labelled x --unlabelled y --out out --set crop=56 batch=4", "its own --set"),
        ("pack s3://key:sec/ret@bucket/x out", "holds a password"),
        ("pack s3://key:7/secret@bucket/x out", "holds a password"),
        ("export . out --val x", "vouches for a --precision"),
        ("pack nonsense://x out", "Cannot open nonsense://x"),
        ("pack . out --task segmentaton", "Did you mean 'segmentation'"),
        ("pack . out --shard-size 0", "out of range"),
        ("inspect nowhere", "not a data set, a run or labels"),
        ("eval nowhere nothing", "neither a run nor a weights file"),
        ("eval notes.txt nothing", "not a whole safetensors file"),
        ("stats .", "holds no labels"),
        ("export . out --format pgn", "Did you mean 'png'"),
        ("train --labeled x --out out", "x is not a data set"),
        ("train unimatch-v2-cocoa --labeled x --out out", "Did you mean 'unimatch-v2-coco'"),
        ("train --labeled x --out out --set treshold=0.9", "Did you mean 'threshold'"),
        ("train --labeled x --out out --set threshold=95", "Bad value '95' for the setting 'threshold'"),
        ("train --labeled x --out out --set lr=nan", "Bad value 'nan'"),
        ("train --labeled x --out out --set encoder=dinov2-base --set crop=512", "Use crop=518"),
        ("train --labeled x --out out --set batch=1", "micro_batch=1"),
        ("train --labeled x --out out --set encoder=dinov2-smal", "Did you mean 'dinov2-small'"),
        ("train --labeled x --out out --set crop", "KEY=VALUE"),
        ("train --labeled x --out out --workers 0", "1 or more"),
        ("train --labeled x --out out --workers 5", "batch=10"),
    ],
)
def test_a_mistake_exits_2_with_one_message(arguments, message, tmp_path, monkeypatch):
    put(tmp_path / "notes.txt", "not weights at all")
    monkeypatch.chdir(tmp_path)
    done = call(*arguments.split())
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert "secret" not in done.stderr
    assert not (tmp_path / "out").exists()


def test_users_text_stays_text(tmp_path):
    write_scenes(tmp_path, 1)
    put(tmp_path / "names.txt", "[bold]a[/]\n:smile:\nc\x1b[31m")
    done = call(
        "pack",
        tmp_path / "pictures",
        tmp_path / "set",
        "--masks",
        tmp_path / "truth",
        "--classes",
        tmp_path / "names.txt",
    )
    assert "[bold]a[/]" in done.stdout
    assert ":smile:" in done.stdout
    assert "\x1b" not in done.stdout


def test_commands_that_need_no_network_import_neither_torch_nor_ray(labels, run, tmp_path):
    put(tmp_path / "in/a.jpg", scene(0)[0])
    script = (
        "import sys; from labelmill import jobs; import labelmill.jobs.cli;"
        f"jobs.pack('in', 'set'); jobs.inspect({str(run)!r}); "
        f"jobs.stats({str(labels)!r}); jobs.export({str(labels)!r}, 'out');"
        "print(sorted({'torch', 'ray'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[]\n"
    assert "pack" in run_cli("--help").stdout


@pytest.mark.parametrize(
    ("name", "pool", "expected"),
    [
        ("coco", 114_590, {"crop": 518, "batch": 16, "steps": 143_220, "ohem": False, "inference": "whole"}),
        ("pascal", 10_216, {"crop": 518, "batch": 16, "steps": 38_280, "ohem": False, "inference": "whole"}),
        ("ade20k", 19_579, {"crop": 518, "batch": 8, "steps": 146_820, "ohem": False, "inference": "whole"}),
        ("cityscapes", 2_603, {"crop": 798, "batch": 8, "steps": 58_500, "ohem": True, "inference": "window"}),
    ],
)
def test_the_papers_recipes(name, pool, expected):
    config = fitted(Config.parse(read_recipe(f"unimatch-v2-{name}"), "train"), Data(pool, 100))
    shared = {"ema": 0.996, "burn_in": 0, "lr": 5e-6, "head_lr_factor": 40, "threshold": 0.95, "encoder": "dinov2-base"}
    assert config.model_dump().items() >= (expected | shared).items()


def test_recipes_lists_them_all_and_prints_each_as_a_file_that_train_reads(tmp_path):
    listing = json.loads(call("recipes", "--json").stdout)["recipes"]
    assert [row["recipe"] for row in listing] == list(RECIPES)
    tasks = {"pseco-coco": "detection", "unimatch-v1-acdc": "medical"}
    for name in RECIPES:
        printed = read_recipe(put(tmp_path / "own.yaml", call("recipes", name).stdout))
        assert printed == read_recipe(name)
        config = fitted(Config.parse(printed, "train"), Data(5000, 500, 100, tasks.get(name, "segmentation")))
        assert name.startswith(config.method)
        assert not any((config.probe, config.balance, config.steer, config.true_proposals))
        assert f"`{name}`" in (Path(__file__).parents[2] / "docs/recipes.md").read_text()


def test_recipes_as_people_type_them(tmp_path):
    typed = put(
        tmp_path / "mine.YAML", "\ufeff# mine\r\nLR: 1e-5\r\n\r\nBurn-In: auto\r\nohem: Yes\r\nmethod: FixMatch\r\n"
    )
    expected = Config(lr=1e-5, ohem=True, method="fixmatch")
    assert Config.parse(read_recipe(typed), "train") == expected
    assert Config.parse(read_settings(["lr = 1e-5", "OHEM=True", "method=fixmatch"]), "train") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("lr: " + "[" * 5000, "nests deeper"),
        ("a: &a [1]\nb: [*a, *a]", "aliases"),
        ("lr: 1\nlr: 2", "twice"),
        ("- lr", "not a recipe"),
        ("#" * 70_000, "larger than"),
    ],
    ids=range(6),
)
def test_bad_recipes(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_recipe(put(tmp_path / "recipe.yaml", text))
