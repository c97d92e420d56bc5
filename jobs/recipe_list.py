"""`labelmill recipes`."""

from .console import Result
from .settings import RECIPES, read_recipe


def recipes(name: str | None = None) -> Result:
    """The built-in recipes, or the settings of one."""
    if name is not None:
        return read_recipe(name)
    rows = []
    for own, file in RECIPES.items():
        settings, title = read_recipe(own), file.read_text().partition("\n")[0].removeprefix("# ")
        rows.append(
            {"recipe": own} | {key: settings[key] for key in ("encoder", "crop", "batch")} | {"published": title}
        )
    return {"recipes": rows}
