"""The failures that a user can mend, and the rule for how many bad images a job passes over."""

import math
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

MAX_BAD = 0.1


class UserError(Exception):
    """A mistake in a command or its input. The message names the file or key, the cause and the mend."""


class BadImageError(UserError):
    """Bytes that are not a usable image. Jobs skip the image and list it."""


class DamagedError(UserError):
    """Stored bytes that are missing, or differ from what their index or marker recorded."""


def check_bad_share(bad: Mapping[str, str], total: int, max_bad: float, option: str = "--set max_bad=SHARE") -> None:
    """Fail when more than `max_bad` of `total` images (rounded up), or all of them, are bad."""
    if len(bad) > math.ceil(max_bad * total) or 0 < total == len(bad):
        examples = listed(f"{name} ({reason})" for name, reason in bad.items())
        raise UserError(
            f"{len(bad)} of {total} images are unusable: {examples}. "
            f"Mend or remove them, or allow a larger share than {max_bad:g} with {option}."
        )


def listed(items: Iterable[object], most: int = 5) -> str:
    """The first few items, for a message."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`, suggesting the near one."""
    given = list(choices)
    near = get_close_matches(name.lower(), given, n=1)
    mend = f"Did you mean '{near[0]}'?" if near else f"Choose from: {listed(given, 50)}."
    return UserError(f"Unknown {kind} '{name}'. {mend}")
