"""From a recipe and `--set` to one Config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ..models.catalog import is_folder
from ..storage.errors import UserError, unknown
from ..storage.location import Location, Where
from ..storage.sources.lists import read_text

Settings = Mapping[str, Any] | Sequence[str]  # values by key, or KEY=VALUE texts
RECIPES = {file.stem: file for file in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}
MAX_RECIPE_BYTES = 64 << 10
MAX_RECIPE_DEPTH = 8


def read_training(recipe: Where | None, settings: Settings | None, steps: int | None) -> dict[str, Any]:
    return read_recipe(recipe) | read_settings(settings) | ({} if steps is None else {"steps": steps})


def read_settings(settings: Settings | None) -> dict[str, Any]:
    if isinstance(settings, Mapping):
        return dict(settings)
    values = {}
    for text in settings or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"Cannot read --set {text}. Write KEY=VALUE, as in --set crop=518.")
        values[_key(key)] = _text(key, value.strip().strip("[]"))  # Config gives each text its type
    return values


def read_recipe(recipe: Where | None) -> dict[str, Any]:
    if recipe is None:
        return {}
    file = Location.of(RECIPES.get(str(recipe).lower(), recipe))
    if not file.is_file() and not str(recipe).lower().endswith((".yaml", ".yml")):
        if "=" in str(recipe):
            raise UserError(f"'{recipe}' is not a recipe. Give each setting its own --set.")
        raise unknown("recipe", str(recipe), RECIPES)
    if file.stat().size > MAX_RECIPE_BYTES:
        raise UserError(f"{file} is larger than {MAX_RECIPE_BYTES:,} bytes. Check that it is a recipe.")
    text = read_text(file)
    try:
        _check_shape(text, file)
        fields = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(fields, dict):
        raise UserError(f"{file} is not a recipe. Write one 'key: value' on each line.")
    keys = [_key(node.value) for node, _ in yaml.compose(text, yaml.SafeLoader).value]  # type: ignore
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"{file} sets '{twice[0]}' twice. Keep one.")
    return {_key(key): _text(key, value) if isinstance(value, str) else value for key, value in fields.items()}


def _key(text: object) -> str:
    return str(text).strip().lower().replace("-", "_")


def _text(key: str, value: str) -> str:
    return value if _key(key) == "encoder" and is_folder(value) else value.lower()


def _check_shape(text: str, file: Location) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_RECIPE_DEPTH or isinstance(event, yaml.AliasEvent):
            raise UserError(f"{file} uses aliases or nests deeper than {MAX_RECIPE_DEPTH}. A recipe is flat.")
