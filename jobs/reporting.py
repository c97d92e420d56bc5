"""`labelmill report`."""

import time

from ..storage.errors import UserError
from ..storage.labels import LabelsRecord
from ..storage.location import Location, Where
from ..storage.runs import Rounds, RunRecord
from ..storage.sweeps import SweepRecord
from .console import Result, timing
from .report_page import SIGNATURE, Page
from .report_page.of_labels import labels_page
from .report_page.of_run import rounds_page, run_page
from .report_page.of_sweep import sweep_page
from .statistics import open_pool


def report(source: Where, *, out: Where | None = None, val: Where | None = None) -> Result:
    """Write one self-contained HTML page on a run, a labelled pool or a sweep. It replaces only an earlier report."""
    began, root = time.monotonic(), Location.of(source)
    file = root if out is None else Location.of(out)
    if out is None or not (file.is_file() or file.name.lower().endswith((".html", ".htm"))):
        file = file / "report.html"
    if file.is_file() and SIGNATURE.encode() not in file.read_range(0, 1024):
        raise UserError(f"{file} exists and is not a report, so it is not overwritten. Name another --out.")
    page = _page(root, val)
    file.write(data := page.html().encode())
    findings = [{"finding": finding.text} for finding in page.findings]
    return {"report": file.url, "bytes": len(data), "findings": findings, **timing(began)}


def _page(root: Location, val: Where | None) -> Page:
    if LabelsRecord.find(root):
        return labels_page(open_pool(root, val))
    if val is not None:
        raise UserError(f"--val applies to labels, and {root} holds none. Leave it out.")
    if run := RunRecord.find(root):
        return run_page(root, run)
    if rounds := Rounds.find(root):
        return rounds_page(root, rounds)
    if sweep := SweepRecord.find(root):
        return sweep_page(root, sweep)
    raise UserError(f"{root} is not a run, labels or a sweep. Check the path.")
