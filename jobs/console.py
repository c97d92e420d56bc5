"""What a person sees: progress and notes on stderr, results on stdout. Users' text is never read as markup."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from ..storage.claims import Claim

Result = dict[str, Any]
MOST_LISTED = 20
UNPRINTED = ("config", "histogram", "reliability", "caveats")  # for --json alone
PLAIN_SECONDS = 15  # between progress lines, where there is no terminal to draw a bar on

_errors = Console(stderr=True, markup=False, emoji=False, highlight=False)


def printable(text: object) -> str:
    """File names may hold control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", str(text))


def note(message: str, style: str | None = None) -> None:
    _errors.print(printable(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    note(f"Warning: {message}", "yellow")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


logging.getLogger("labelmill").addHandler(_Warnings(logging.WARNING))


class Bar:
    def __init__(self, display: bars.Progress, title: str, total: int, done: int, claim: "Claim | None") -> None:
        self._display, self._title, self._total, self._claim = display, title, total, claim
        self._task = display.add_task(title, total=total, completed=done, detail="")
        self._printed_at = time.monotonic()
        self._initial, self._first, self._began = done, (done, self._printed_at), self._printed_at
        self.show(done)

    def show(self, done: int, detail: str = "") -> None:
        now = time.monotonic()
        self._display.update(self._task, completed=done, detail=detail)
        if self._first[0] == self._initial:  # the rate leaves out the time taken to start
            self._first = (done, now)
        first, since = self._first if done > self._first[0] else (self._initial, self._began)  # all came at once
        rate = (done - first) / max(1e-9, now - since)
        if self._claim:
            self._claim.report(self._title, done, self._total, rate)
        if not _errors.is_terminal and now - self._printed_at > PLAIN_SECONDS and rate > 0:
            self._printed_at, left = now, timedelta(seconds=round((self._total - done) / rate))
            note(f"{self._title} {done}/{self._total}, {left} left  {detail}".rstrip())


@contextmanager
def progress(title: str, total: int, done: int = 0, claim: "Claim | None" = None) -> Iterator[Bar]:
    """With a claim, the progress also goes to whoever inspects the output."""
    columns = [
        bars.TextColumn("{task.description}"),
        bars.BarColumn(20),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
    ]
    hidden = not (_errors.is_terminal or _errors.is_jupyter)
    with bars.Progress(*columns, console=_errors, transient=True, disable=hidden, redirect_stdout=False) as display:
        yield Bar(display, title, total, done, claim)


def timing(began: float, images: int | None = None) -> Result:
    seconds = time.monotonic() - began
    return {"seconds": round(seconds, 3)} | (
        {} if images is None else {"images_per_second": round(images / seconds, 2)}
    )


def skipped_fields(skipped: dict[str, str]) -> Result:
    return {"skipped": len(skipped), "skipped_images": [{"name": n, "reason": r} for n, r in skipped.items()]}


def print_result(result: Result) -> None:
    """Lists of rows as tables, and then all else as one name and value on each line."""
    out = Console(markup=False, emoji=False, highlight=False)
    tables = {k: v for k, v in result.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
    tables = {name: rows for name, rows in tables.items() if name not in UNPRINTED}
    for name, rows in tables.items():
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column, value in rows[0].items():
            heading = column.replace("percent", "%").replace("confidence", "conf.").replace("_", "\n")
            table.add_column(heading, justify="left" if isinstance(value, str) else "right", overflow="fold")
        shown = rows if name in ("classes", "recipes") else rows[:MOST_LISTED]
        for row in shown:
            table.add_row(*map(_text, row.values()))
        if len(shown) < len(rows):
            table.caption = f"and {len(rows) - len(shown)} more; --json lists all"
        out.print(table)
    plain = {k: v for k, v in result.items() if k not in tables and v not in (None, [], {}) and k not in UNPRINTED}
    width = max(map(len, plain), default=0)
    for name, value in plain.items():
        out.print(f"{name.replace('_', ' '):<{width}}  {_text(value)}", soft_wrap=True)


def print_yaml(result: Result) -> None:
    import yaml

    print(printable(yaml.safe_dump(result, sort_keys=False)), end="")


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.2g}" if 0 < abs(value) < 0.01 else f"{value:,.2f}"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(item)}" for name, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return "" if value is None else printable(value)
