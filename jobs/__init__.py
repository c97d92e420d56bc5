"""The Python API: one function for each command. They are imported on first use, which keeps torch and Ray out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..storage.errors import UserError
    from .demonstration import demo
    from .evaluation import eval
    from .exporting import export
    from .inspection import inspect
    from .labeling import label
    from .packing import pack
    from .prediction import load
    from .recipe_list import recipes
    from .reporting import report
    from .selecting import select
    from .statistics import stats
    from .sweeping import scale
    from .training import train

_MODULES = {
    "UserError": "..storage.errors",
    "demo": ".demonstration",
    "eval": ".evaluation",
    "export": ".exporting",
    "inspect": ".inspection",
    "label": ".labeling",
    "load": ".prediction",
    "pack": ".packing",
    "recipes": ".recipe_list",
    "report": ".reporting",
    "scale": ".sweeping",
    "select": ".selecting",
    "stats": ".statistics",
    "train": ".training",
}
__all__ = [
    "UserError",
    "demo",
    "eval",
    "export",
    "inspect",
    "label",
    "load",
    "pack",
    "recipes",
    "report",
    "scale",
    "select",
    "stats",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
