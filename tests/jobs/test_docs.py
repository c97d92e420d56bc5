"""The manual's commands and examples run, and its table of settings is the config type's."""

import os
import re
import shlex
import shutil
from pathlib import Path

from builders import TINY, write_scenes
from labelmill.jobs.cli import app
from labelmill.pipeline.config import Config
from typer.testing import CliRunner

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_and_the_python_examples_run(tmp_path, monkeypatch):
    for first, (images, masks) in enumerate(
        [("photos", "photo-masks"), ("held-out", "held-out-masks"), ("unlabeled-photos", "x")]
    ):
        classes = write_scenes(tmp_path / "made", 3, 10 * first)["classes"]
        (tmp_path / "made/pictures").rename(tmp_path / images)
        (tmp_path / "made/truth").rename(tmp_path / masks)
    shutil.copy(classes, tmp_path / "classes.txt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("labelmill.jobs.settings.read_recipe", lambda recipe: TINY | {"steps": 3})

    pages = ("README.md", "docs/recipes.md", "docs/analysis.md")
    text = "".join(block for page in pages for block in blocks(page, "sh"))
    for large, small in {"dinov2-base": "tiny-untrained", "1000,4000,16000": "1,2,3 --seeds 1"}.items():
        text = text.replace(large, small)
    for line in (line for line in text.splitlines() if line.startswith("labelmill")):
        assert CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False).exit_code == 0, line
    for page in ("docs/labelling.md", "docs/configuration.md"):
        exec("\n".join(blocks(page, "python")), {})
    assert len(list((tmp_path / "masks").iterdir())) == 3
    assert (tmp_path / "overlay.jpg").exists()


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
