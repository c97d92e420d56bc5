"""The report, in a real browser that has no network."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from builders import TINY, put, scene, write_scenes
from labelmill import jobs
from labelmill.jobs import UserError, forecasting
from labelmill.jobs.report_page import of_sweep
from labelmill.storage.location import Location
from labelmill.storage.sweeps import SweepRecord
from playwright.sync_api import sync_playwright

CLASSES = ["<script>window.hit=1</script>", "$a_b^{$ &amp; it's", "_</svg>猫{0}"]
NAME = '<img src=x onerror=window.hit=1>".jpg'


@pytest.fixture(scope="module")
def opened():
    if not (chromium := shutil.which("chromium")):
        assert not os.environ.get("CI")
        pytest.skip("needs chromium on the path")

    @contextmanager
    def open_page(file):
        page, problems = browser.new_page(offline=True), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on(
            "request", lambda request: request.url.startswith(("data:", f"file://{file}")) or problems.append(request)
        )
        page.goto(f"file://{file}")
        yield page
        assert not problems
        assert page.evaluate("window.hit") is None

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        yield open_page
        browser.close()


def test_a_pools_and_a_runs_report_work_and_keep_names_as_text(opened, sets, tmp_path):
    for name, count, first in (("labeled", 6, 0), ("val", 10, 50)):
        options = write_scenes(tmp_path / "in" / name, count, first)
        put(options["classes"], "\n".join(CLASSES))
        jobs.pack(tmp_path / "in" / name / "pictures", tmp_path / name, **options)
    put(tmp_path / "pool" / NAME, scene(99)[0])
    put(tmp_path / "pool/plain.jpg", scene(98)[0])
    run, labels, settings = tmp_path / "run", tmp_path / "labels", TINY | {"validate_every": 5}
    jobs.train(
        labeled=tmp_path / "labeled", unlabeled=sets.pool, val=tmp_path / "val", out=run, steps=10, settings=settings
    )
    jobs.label(run, tmp_path / "pool", labels)

    with opened(jobs.report(labels)["report"]) as page:
        assert (
            f"About {jobs.stats(labels)['estimated_accuracy']:.1f}%" in page.locator("#findings li").first.inner_text()
        )
        assert NAME in page.locator("figcaption b").all_inner_texts()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [720] * 6
        for threshold in (40, 60):
            page.locator("#slider input").fill(str(threshold))
            expected = jobs.stats(labels, threshold=threshold / 100)["classes"][0]
            cells = page.locator("#slider tbody tr").first.locator("td").all_inner_texts()
            assert cells == [CLASSES[0], *(f"{expected[k]:.1f}%" for k in ("kept_percent", "coverage", "precision"))]
    with opened(jobs.report(run, out=tmp_path / "run.html")["report"]) as page:
        assert f"{jobs.inspect(run)['miou']:.1f} mIoU" in page.locator("#findings").inner_text()
        assert {"Loss", "Validation mIoU", *CLASSES[1:]} <= set(page.locator(".charts text").all_text_contents())
        assert set(CLASSES) <= set(page.locator("td").all_inner_texts())


@pytest.mark.parametrize(("span", "expected"), [(6, "would add"), (0, "No forecast")])
def test_a_sweeps_report(opened, tmp_path, monkeypatch, span, expected):
    rng, sizes = np.random.default_rng(0), [0, 1000, 4000, 16_000, 64_000]
    SweepRecord(task="segmentation", defining={"--equal-epochs": False}, sizes=sizes, seeds=[0, 1, 2]).save(
        Location(str(tmp_path))
    )
    run = {"steps": 40_000, "batch": 8, "device_seconds": 7200, "config": {"burn_in": 0}}
    runs = {
        (size, seed): run
        | {
            "task": "segmentation",
            "last_miou": {"teacher": rng.normal(60 + span - span * (1 + size / 2000) ** -0.5, 0.2)},
        }
        for size in sizes
        for seed in range(3)
    }
    for module in (forecasting, of_sweep):
        monkeypatch.setattr(module, "finished_runs", lambda *_: runs)
    with opened(jobs.report(tmp_path)["report"]) as page:
        assert expected in page.locator("#findings li").first.inner_text()
        assert "90% band" in page.locator(".charts text").all_text_contents()
    if span:
        costs = [(row["size"], row["device_hours"]) for row in jobs.inspect(tmp_path)["forecast"]]
        assert costs == [(128_000, 2), (256_000, 2), (640_000, 4)]


def test_a_report_replaces_only_a_report(run, sets, tmp_path):
    assert jobs.report(run, out=tmp_path)["report"] == jobs.report(run, out=tmp_path / "report.html")["report"]
    with pytest.raises(UserError, match="not a report"):
        jobs.report(run, out=put(tmp_path / "mine.html", "<p>mine"))
    with pytest.raises(UserError, match="not a run, labels or a sweep"):
        jobs.report(sets.pool)


def test_a_report_without_a_validation_set_or_the_pool(sets, tmp_path):
    write_scenes(tmp_path, 1)
    jobs.train(labeled=sets.labeled, out=tmp_path / "run", steps=1, settings=TINY)
    jobs.label(tmp_path / "run", tmp_path / "pictures", tmp_path / "labels")
    shutil.rmtree(tmp_path / "pictures")
    for name, expected in (("run", "has not been validated"), ("labels", "Confidence is not accuracy")):
        assert expected in str(jobs.report(tmp_path / name)["findings"])


def test_a_page_of_very_many_classes_stays_small(tmp_path):
    put(tmp_path / "classes.txt", "\n".join(f"species{number}" for number in range(20_000)))
    for number in range(4):
        put(tmp_path / f"files/species{number % 2}/{number}.jpg", scene(number)[0])
    jobs.pack(tmp_path / "files", tmp_path / "set", task="classification", classes=tmp_path / "classes.txt")
    settings = TINY | {"probe": False}
    jobs.train(labeled=tmp_path / "set", val=tmp_path / "set", out=tmp_path / "run", steps=2, settings=settings)
    jobs.label(tmp_path / "run", tmp_path / "set", tmp_path / "labels")
    assert jobs.report(tmp_path / "labels")["bytes"] < 5e6
    assert "The first 1000 of 20000 rows" in (tmp_path / "labels/report.html").read_text()
