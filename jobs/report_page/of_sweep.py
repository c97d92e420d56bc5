"""The report on a sweep."""

from ...storage.location import Location
from ...storage.sweeps import SweepRecord
from ..forecasting import describe_sweep, finished_runs, scores_of
from ..run_results import score_of
from . import Finding, Page, Section, Table, charts


def sweep_page(root: Location, record: SweepRecord) -> Page:
    result = describe_sweep(root, record)
    forecast, (done, planned) = result["forecast"], result["runs"].values()
    key, title = score_of(result)
    page = Page("Would more unlabelled data pay?", root.url)
    page.findings.append(Finding(result["finding"]) if forecast else Finding(f"No forecast. {result['finding']}", True))
    if done < planned:
        page.findings.append(Finding(f"Only {done} of the {planned} runs have finished.", True))
    if "sizes" not in result:
        return page
    if test := result.get("self_test"):
        text = (
            f"From the smaller sizes, the fit expected {test['predicted']:.1f} {title} ({test['predicted_low']:.1f} to "
            f"{test['predicted_high']:.1f}) at {test['size']:,} images. The runs scored {test['measured']:.1f}."
        )
        page.findings.append(Finding(text, not test["passed"]))
    alone, largest = result["sizes"][0], result["sizes"][-1]
    page.figures = [
        (f"{alone[key]:.1f}", f"{title} on labels alone"),
        (f"{largest['gain']:+.1f}", f"with {largest['size']:,} pool images"),
        *([(f"±{result['seed_noise']:.1f}", "between seeds")] if result["seed_noise"] is not None else []),
        (f"{result['device_hours']:.2g}", f"device-hours for {done} runs"),
    ]
    size, cost = {"size": ("Pool images", "{:,}")}, {"device_hours": ("Device-hours a run", "{:.2g}")}
    gain = {"gain": ("Gain", "{:+.2f}"), "gain_low": ("from", "{:+.2f}"), "gain_high": ("to", "{:+.2f}")}
    measured = size | {"seeds": ("Seeds", "{}"), key: (title, "{:.2f}")} | gain | cost
    chart = charts.scaling(
        f"{title} by pool size", scores_of(finished_runs(root, record)), forecast and forecast[-1]["size"], title
    )
    text = "The last weights' scores. The intervals cover the noise between seeds, on this one validation set."
    page.sections.append(Section("Measured", text, [chart], Table(measured, result["sizes"])))
    if forecast:
        more = {
            "more": ("Over the largest", "{:+.2f}"),
            "more_low": ("from", "{:+.2f}"),
            "more_high": ("to", "{:+.2f}"),
        }
        text = "For more images of the same kind, in a run that is long enough to see each once."
        page.sections.append(
            Section("Forecast", text, table=Table(size | gain | more | {"steps": ("Steps", "{:,}")} | cost, forecast))
        )
    return page
