"""The report on a run, or on rounds of self-training."""

import numpy as np

from ...pipeline.class_shares import VANISHED
from ...pipeline.methods import METHODS
from ...pipeline.model_files import ModelFile
from ...pipeline.trust import validation_results
from ...storage.errors import listed
from ...storage.location import Location
from ...storage.pictures import tint
from ...storage.runs import Rounds, RunRecord
from ...storage.tasks import KINDS
from ..console import Result
from ..inspection import inspect
from ..run_results import read_metrics, score_of
from . import Finding, Page, Section, Table, charts
from .confidence import commonest, confidence_sections


def run_page(root: Location, record: RunRecord) -> Page:
    run = inspect(root)
    page = Page("Training report", root.url, findings=run_findings(run))
    kind = KINDS[record.task]
    if run["best"]:
        page.figures.append((f"{run[kind.score[0]]:.1f}", f"validation {kind.score[1]}"))
    if "ap50" in run:
        page.figures.append((f"{run['ap50']:.1f}", "AP50"))
    if "gain" in run:
        page.figures.append((f"{run['gain']['best']:+.1f}", "over labels alone"))
    seen = run["unlabeled_images"]["seen"]
    page.figures += [(f"{run['steps']:,}", f"steps of {run['method']}"), (f"{seen:,}", "pool images seen")]
    page.figures.append((f"{run['training_seconds'] / 60:,.1f} min", "of training"))
    page.sections = training_sections(root, run)
    columns = {
        "class": ("Class", "{}"),
        "labeled_percent": ("Of the labels", "{:.2f}%"),
        "pseudo_percent": ("Of the late pseudo-labels", "{:.2f}%"),
        kind.class_score[0]: (f"Validation {kind.class_score[1]}", "{:.1f}"),
    }
    colours = [tint(number) for number in range(len(record.classes))]
    page.sections.append(Section("Classes", table=Table(columns, run["classes"], colours)))
    if run["best"] and (reference := ModelFile.open(root).reference) and "truth" in reference.tables:
        judged = validation_results(reference.tables, kind.has_volumes, len(record.classes))
        page.sections += confidence_sections(kind, record.classes, judged, None)
    settings = [{"key": key, "value": "auto" if value is None else value} for key, value in record.config.items()]
    page.sections.append(Section("Settings", table=Table({"key": ("Key", "{}"), "value": ("Value", "{}")}, settings)))
    return page


def rounds_page(root: Location, record: Rounds) -> Page:
    result = inspect(root)
    best = root / Rounds.run(result.get("best_round", 0))
    page = run_page(best, run) if (run := RunRecord.find(best)) else Page("Training report", "")
    page.subject, done = root.url, len(result.get("rounds", ()))
    text = f"{max(0, done - 1)} of {record.rounds} rounds of self-training have finished."
    page.findings[:0] = [Finding(f"{text} This page shows {best.parent.name}.", done <= record.rounds), *_gain(result)]
    key, title = score_of(result)
    columns = {"round": ("Round", "{}"), key: (f"Validation {title}", "{:.1f}"), "seconds": ("Training", "{:,.0f} s")}
    page.sections.insert(
        0, Section("Rounds", "Round 0 is on labels alone.", table=Table(columns, result.get("rounds", [])))
    )
    return page


def run_findings(run: Result) -> list[Finding]:
    findings, pool = [], run["unlabeled_images"]
    if run["steps"] < run["planned_steps"]:
        findings.append(Finding(f"The run has done {run['steps']:,} of its {run['planned_steps']:,} steps.", True))
    if run["best"]:
        (key, title), (own, own_title) = score_of(run), KINDS[run["task"]].class_score
        worst = sorted(run["classes"], key=lambda row: row[own])[: min(3, max(1, len(run["classes"]) // 2))]
        weakest = listed(f"{row['class']} ({row[own]:.0f})" for row in worst)
        best = f"The best weights, the {run['best']['role']}'s at step {run['best']['step']:,}"
        findings.append(Finding(f"{best}, score {run[key]:.1f} {title}. The lowest {own_title}: {weakest}."))
    else:
        findings.append(Finding("The run has not been validated, so nothing here says how accurate it is.", True))
    if run["validated_on"]:
        findings.append(Finding("The run validated on its own training images, so its scores are too high.", True))
    if run["method"] != "supervised":
        unknown = Finding("How much the pool added is not known. `train --baseline` measures it.")
        findings += _gain(run) or [unknown]
        if pool["seen"] < pool["of"]:
            findings.append(Finding(f"The run saw only {pool['seen']:,} of the pool's {pool['of']:,} images.", True))
    if gone := [r["class"] for r in run["classes"] if r.get("pseudo_percent", 100) < VANISHED * r["labeled_percent"]]:
        findings.append(
            Finding(f"These classes have almost vanished from the pseudo-labels: {listed(gone, 10)}.", True)
        )
    if run["skipped"]:
        findings.append(Finding(f"{run['skipped']:,} corrupt images were skipped. `inspect` lists them.", True))
    return findings


def _gain(run: Result) -> list[Finding]:
    if "gain" not in run:
        return []
    best, last = run["gain"]["best"], run["gain"]["last"]
    text = (
        f"Against labels alone, the pool changed the best weights' {score_of(run)[1]} by {best:+.1f}, and the last's "
        f"by {last:+.1f}."
    )
    return [Finding(f"{text} That is one seed; `labelmill scale` measures the noise.", best <= 0)]


def training_sections(root: Location, run: Result) -> list[Section]:
    train, val, shares = (read_metrics(root, kind, run["steps"]) for kind in ("train", "val", "classes"))
    if not train or len(train) < 2:
        return []

    def series(names: dict[str, str], factor: float = 1) -> charts.Series:
        columns = {
            title: train.select(["step", n]).drop_null() for n, title in names.items() if n in train.column_names
        }
        return {title: (own[0].to_numpy(), factor * own[1].to_numpy()) for title, own in columns.items() if own}

    losses = {"loss_labeled": "Labelled"} | dict.fromkeys(METHODS[run["method"]].metrics[:1], "Pool")
    key, title = score_of(run)
    figures = [charts.lines("Loss", series(losses), "Step", ylim=(0, None))]
    if val and len(set(val["step"].to_pylist())) > 1:
        rows = val.select(["step", "role", key]).to_pylist()
        by_role = {role: [(r["step"], r[key]) for r in rows if r["role"] == role] for role in ("student", "teacher")}
        figures.append(
            charts.lines(f"Validation {title}", {k.title(): np.transpose(v) for k, v in by_role.items()}, "Step")
        )
    if kept := series({"kept": "Kept", "confidence": "Confidence"}, 100):
        figures.append(charts.lines("Pseudo-labels (%)", kept, "Step", ylim=(0, 102)))
    if shares:
        steps, at = np.unique(shares["step"].to_numpy(), return_inverse=True)
        pixels = np.zeros((len(steps), len(run["classes"])))
        np.add.at(pixels, (at, shares["class_id"].to_numpy()), shares["count"].to_numpy())
        parts = np.array_split(np.arange(len(steps)), min(len(steps), 10, 2 + run["steps"] // 100))
        percents = 100 * np.array([pixels[part].sum(0) / pixels[part].sum() for part in parts])
        drawn, ends = commonest(pixels.sum(0)), [steps[part[-1]] for part in parts]
        curves = {run["classes"][n]["class"]: (ends, percents[:, n].clip(min=0.01)) for n in drawn}
        style = {"yscale": "log", "ylim": (None, 100)}
        figures.append(charts.lines("Share of the pseudo-labels (%)", curves, "Step", list(map(tint, drawn)), **style))
    return [Section("Training", charts=figures)]
