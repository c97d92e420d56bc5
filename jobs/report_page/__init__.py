"""The report as one HTML file that loads nothing. The template escapes all text, and only charts are markup."""

import base64
import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader

from ..console import printable

HERE = Path(__file__).parent
MOST_ROWS = 1000  # of a table, which keeps a page of any number of classes small
SIGNATURE = '<meta name="generator" content="Labelmill">'


class Finding(NamedTuple):
    text: str
    is_warning: bool = False


class Picture(NamedTuple):
    jpeg: bytes
    name: str
    caption: str


class Table(NamedTuple):
    columns: dict[str, tuple[str, str]]  # by key: the heading and the number format. One that no row has is left out
    rows: list[dict[str, Any]]
    colours: list[str] | None = None  # a swatch for each row


@dataclass
class Section:
    title: str
    text: str = ""
    charts: list[str] = field(default_factory=list)  # SVG
    table: Table | None = None
    pictures: list[Picture] = field(default_factory=list)
    slider: dict[str, Any] | None = None  # what page.js shows


@dataclass
class Page:
    title: str
    subject: str
    figures: list[tuple[str, str]] = field(default_factory=list)  # the headline values, with what each is
    findings: list[Finding] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)

    def html(self) -> str:
        templates = Environment(loader=FileSystemLoader(HERE), autoescape=True, trim_blocks=True, lstrip_blocks=True)
        templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
        script, style = ((HERE / name).read_text() for name in ("page.js", "page.css"))
        digest = hashlib.sha256(script.encode()).digest()
        parts = {"script": script, "digest": digest, "style": style, "signature": SIGNATURE, "most_rows": MOST_ROWS}
        return printable(templates.get_template("page.html").render(page=self, **parts))
